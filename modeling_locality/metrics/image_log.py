"""What scoring keeps of each image: a few counts, for intervals, and small pictures of the worst and of some others."""

import heapq
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

NUM_WORST, NUM_TYPICAL, _NUM_CANDIDATES = 4, 4, 16
THUMBNAIL_SIDE = 320


class Example(NamedTuple):
    """One scored image.

    Attributes:
        score: From 0 to 1: the share of its pixels that are right, or the probability of its true class.
        photo: A small (height, width, 3) uint8 copy.
        truth, prediction: Class ids: one, or a mask of that copy's size.
    """

    name: str
    score: float
    photo: np.ndarray
    truth: Any
    prediction: Any


@dataclass
class ImageLog:
    """Memory grows by a few numbers for each image and each class that it has."""

    scores: list[float] = field(default_factory=list)
    counts: list[np.ndarray] = field(default_factory=list)  # for each image, rows of (class, hits, total)
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # by (truth, prediction)
    worst: list[Example] = field(default_factory=list)
    candidates: list[Example] = field(default_factory=list)  # a sample by their names, the same in any order

    def add(self, name: str, score: float, counts: np.ndarray, draw: Callable[[], tuple[np.ndarray, Any, Any]]) -> None:
        """`draw` gives the photo, the truth and the prediction, and is called only if they are kept."""
        self.scores.append(score)
        self.counts.append(counts)
        is_worst = len(self.worst) < NUM_WORST or score < self.worst[-1].score
        is_sampled = len(self.candidates) < _NUM_CANDIDATES or _draw(name) < _draw(self.candidates[-1].name)
        if is_worst or is_sampled:
            example = Example(name, score, *draw())
            self._keep([*self.worst, example], [*self.candidates, example])

    def _keep(self, worst: list[Example], candidates: list[Example]) -> None:
        self.worst = heapq.nsmallest(NUM_WORST, worst, lambda example: example.score)
        self.candidates = heapq.nsmallest(_NUM_CANDIDATES, candidates, lambda example: _draw(example.name))

    def merge(self, logs: Sequence["ImageLog"]) -> None:
        """Become the whole of all processes' logs."""
        self.confusion = sum((log.confusion for log in logs), Counter())
        self.scores = [score for log in logs for score in log.scores]
        self.counts = [counts for log in logs for counts in log.counts]
        self._keep([each for log in logs for each in log.worst], [each for log in logs for each in log.candidates])

    @property
    def typical(self) -> list[Example]:
        median, shown = float(np.median(self.scores)), {example.name for example in self.worst}
        others = [example for example in self.candidates if example.name not in shown]
        return heapq.nsmallest(NUM_TYPICAL, others, lambda example: abs(example.score - median))


def _draw(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))
