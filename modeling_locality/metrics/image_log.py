"""Records each scored image's counts for the confidence intervals, and keeps a few images for the report."""

import heapq
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NUM_WORST = 4
NUM_TYPICAL = 4
_SAMPLE_SIZE = 16  # the typical images are chosen from a sample of this many
THUMBNAIL_SIDE = 320


class Thumbnail(NamedTuple):
    """What the report shows of a scored image. Each task's scorer makes its own."""

    caption: str
    photo: np.ndarray  # (height, width, 3) uint8
    masks: Sequence[np.ndarray] = ()  # each is drawn over a further copy of the photo
    classes: Sequence[int] = ()  # a classifier's true and predicted class, whose heat maps the report shows


class Example(NamedTuple):
    name: str
    score: float  # from 0 to 1, such as the mean IoU or the probability of the true class
    thumbnail: Thumbnail


@dataclass
class ImageLog:
    scores: list[float] = field(default_factory=list)
    counts: list[np.ndarray] = field(default_factory=list)  # for each image, rows of (class, hits, total)
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # by (true class, predicted class)
    worst: list[Example] = field(default_factory=list)
    sample: list[Example] = field(default_factory=list)

    def add(self, name: str, score: float, counts: np.ndarray, make_thumbnail: Callable[[], Thumbnail]) -> None:
        """Record one image. `make_thumbnail` is called only if the image is kept."""
        self.scores.append(score)
        self.counts.append(counts)
        is_worst = len(self.worst) < NUM_WORST or score < self.worst[-1].score
        is_sampled = len(self.sample) < _SAMPLE_SIZE or _hash(name) < _hash(self.sample[-1].name)
        if is_worst or is_sampled:
            examples = [Example(name, score, make_thumbnail())]
            self.keep(examples, examples)

    def keep(self, worst: list[Example], sample: list[Example]) -> None:
        self.worst = heapq.nsmallest(NUM_WORST, self.worst + worst, lambda example: example.score)
        self.sample = heapq.nsmallest(_SAMPLE_SIZE, self.sample + sample, lambda example: _hash(example.name))

    def merge(self, logs: Sequence["ImageLog"]) -> None:
        """Replace this log's contents with those of all the processes' logs, which include this one."""
        merged = ImageLog()
        for log in logs:
            merged.scores += log.scores
            merged.counts += log.counts
            merged.confusion += log.confusion
            merged.keep(log.worst, log.sample)
        vars(self).update(vars(merged))

    @property
    def typical(self) -> list[Example]:
        """The sampled images that score closest to the median, apart from the worst ones."""
        median = float(np.median(self.scores))
        worst_names = {example.name for example in self.worst}
        others = [example for example in self.sample if example.name not in worst_names]
        return heapq.nsmallest(NUM_TYPICAL, others, lambda example: abs(example.score - median))


def _hash(name: str) -> int:
    """Hash an image's name. Sampling the lowest hashes gives the same images in whatever order they are scored."""
    return zlib.crc32(name.encode(errors="replace"))
