"""Chooses the photos whose patches best cover those of a whole set.

A photo covers a patch by the highest cosine similarity that any of its own patches has to it. The photos are chosen one
by one, and each is the one that raises the coverage of a sample of all patches most (greedy facility location).
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

NUM_SAMPLED_PATCHES = 1500


def sample_patches(photos: Iterable[Tensor]) -> Tensor:
    """Return a uniform random sample of the photos' (patches, width) features, holding one photo at a time."""
    generator = torch.Generator().manual_seed(0)
    sample = torch.empty(0)
    priorities = torch.empty(0)
    for patches in photos:
        priorities = torch.cat([priorities, torch.rand(len(patches), generator=generator)])
        priorities, kept = priorities.topk(min(NUM_SAMPLED_PATCHES, len(priorities)))
        sample = torch.cat([sample, patches.float()])[kept]
    return sample


def coverage(patches: Tensor, sample: Tensor) -> Tensor:
    """Return how well one photo's patches cover each patch of the sample."""
    return (F.normalize(sample, dim=1) @ F.normalize(patches.float(), dim=1).T).amax(1)


def choose(coverages: Tensor, covered: Tensor, count: int) -> list[tuple[int, float]]:
    """Return the indices of `count` photos, best first, each with the mean coverage once it is added.

    Args:
        coverages: Each photo's coverage of the sample, as (photos, sampled patches).
        covered: The coverage that the labelled photos already give.
    """
    chosen = []
    is_taken = torch.zeros(len(coverages), dtype=torch.bool)
    for _ in range(count):
        totals = torch.maximum(coverages, covered).mean(1)
        best = int(totals.masked_fill(is_taken, -torch.inf).argmax())
        is_taken[best] = True
        covered = torch.maximum(covered, coverages[best])
        chosen.append((best, float(totals[best])))
    return chosen
