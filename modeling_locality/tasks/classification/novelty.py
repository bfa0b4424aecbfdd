"""Works out which patches show a photo's class, from the photos' class labels alone.

The patches of each class are modelled by a Gaussian. A patch is novel to a class by its Mahalanobis distance from that
Gaussian, as in anomaly detection (PaDiM, arXiv 2011.08785). It shows its photo's class if other classes find it novel.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

_SHRINKAGE = 0.1  # of the mean variance is added in every direction
_NUM_RIVALS = 4  # each class is compared with this many others, so that the time grows linearly with the classes
_COMPARED_PHOTOS = 12
_PEAK_PATCHES = 3
_NORMAL_RATIO = 1.5
_OWN_WEIGHT = 0.3  # a patch that is rare in its own class too counts less


class Gaussian:
    """One Gaussian for each block, fitted to photos' (blocks, patches, width) features."""

    def __init__(self, photos: Sequence[Tensor]) -> None:
        patches = torch.cat(list(photos), dim=1)
        self.mean = patches.mean(1, keepdim=True)
        patches = patches - self.mean
        covariance = patches.mT @ patches / patches.shape[1]
        identity = torch.eye(patches.shape[2], device=patches.device)
        floor = _SHRINKAGE * patches.square().mean((1, 2), keepdim=True) + 1e-4
        self.whitening = torch.linalg.cholesky(covariance + floor * identity).inverse().mT

    def distance(self, photo: Tensor) -> Tensor:
        """Return each patch's distance in standard deviations per channel, averaged over the blocks."""
        return ((photo - self.mean) @ self.whitening).square().mean(2).sqrt().mean(0)


class Novelty:
    """Compares the classes' patches.

    Args:
        photos: The indices of each class's photos, by class id.
        read: Returns the standardised (blocks, patches, width) features of the photo with an index.
    """

    def __init__(self, photos: Mapping[int, Sequence[int]], read: Callable[[int], Tensor]) -> None:
        self.photos = photos
        self.read = read
        self._gaussian = lru_cache(2 * _NUM_RIVALS)(lambda label: Gaussian([read(index) for index in photos[label]]))

    def _rivals(self, label: int) -> list[int]:
        """Return the classes before and after this one. If `a` is a rival of `b`, then `b` is one of `a`."""
        labels = sorted(self.photos)
        place = labels.index(label)
        offsets = range(-_NUM_RIVALS // 2, _NUM_RIVALS // 2 + 1)
        return sorted({labels[(place + offset) % len(labels)] for offset in offsets} - {label})

    def _typical_and_peak(self, label: int, reference: int) -> Tensor:
        """Return how novel the median patch of a class's photo is to `reference`, and by how much its peak is above."""
        photos = self.photos[label][:_COMPARED_PHOTOS]
        distances = torch.stack([self._gaussian(reference).distance(self.read(index)) for index in photos])
        typical = distances.median(1).values
        peak = distances.topk(min(_PEAK_PATCHES, distances.shape[1])).values.mean(1)
        return torch.stack([typical, peak - typical], dim=1).median(0).values

    def find_normal_class(self) -> int | None:
        """Return the class without a defect, if there is one.

        To that class, the others' photos look familiar except in a few patches. Its own photos have no such patches.
        """
        figures = {}
        for label in sorted(self.photos):
            for reference in (label, *self._rivals(label)):
                figures[label, reference] = self._typical_and_peak(label, reference)
        ratios = {}
        for label in self.photos:
            rivals = self._rivals(label)
            their_typical, their_peak = torch.stack([figures[rival, label] for rival in rivals]).mean(0)
            own_peak = torch.stack([figures[label, rival] for rival in rivals]).mean(0)[1]
            differs_locally = their_peak > their_typical - figures[label, label][0]
            if differs_locally and their_peak > _NORMAL_RATIO * own_peak:
                ratios[label] = float(their_peak / own_peak)
        return max(ratios, key=ratios.__getitem__, default=None)

    def of(self, index: int, label: int, normal_class: int | None) -> Tensor:
        """Return the novelty of a photo's patches: 0 for the median one and 1 for the peak. A normal photo has none."""
        photo = self.read(index)
        if label == normal_class:
            return torch.zeros_like(photo[0, :, 0])
        references = self._rivals(label) if normal_class is None else [normal_class]
        novelty = torch.stack([self._gaussian(other).distance(photo) for other in references]).mean(0)
        novelty -= _OWN_WEIGHT * self._gaussian(label).distance(photo)
        novelty -= novelty.median()
        return novelty / novelty.max().clamp_min(1e-6)
