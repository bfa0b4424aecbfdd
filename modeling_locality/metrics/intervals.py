"""Bootstrap intervals over images. A score here is a mean over classes of hits / total, as mIoU and accuracy are."""

from collections.abc import Callable, Sequence

import numpy as np

# For each image, rows of (class, hits, total). Accuracy is one class with a total of 1.
ImageCounts = Sequence[np.ndarray]
_RESAMPLES, _MAX_RESAMPLED_VALUES = 1000, 2**21


def hit_counts(hits: Sequence[bool]) -> ImageCounts:
    return [np.array([[0, hit, 1]]) for hit in hits]


def _scorer(counts: ImageCounts) -> Callable[[np.ndarray], float]:
    """Return the function from some images' indices, with repeats, to their score."""
    rows = np.concatenate(counts)
    images = np.repeat(np.arange(len(counts)), [len(each) for each in counts])

    def score(chosen: np.ndarray) -> float:
        weights = np.bincount(chosen, minlength=len(counts))[images]
        hits, totals = (np.bincount(rows[:, 0], weights * rows[:, column]) for column in (1, 2))
        return float(np.mean(hits[totals > 0] / totals[totals > 0]))

    return score


def bootstrap_interval(statistic: Callable[[np.ndarray], float], count: int, level: float = 0.95) -> list[float]:
    """Return the percentile interval of a `statistic` of some of `count` images, which it gets as their indices."""
    from scipy.stats import bootstrap  # slow to import

    batch = max(1, _MAX_RESAMPLED_VALUES // count)
    options = {"n_resamples": _RESAMPLES, "batch": batch, "method": "percentile", "rng": 0}
    result = bootstrap((np.arange(count),), statistic, confidence_level=level, **options)
    return [float(end) for end in result.confidence_interval]


def score_of(counts: ImageCounts) -> float:
    return _scorer(counts)(np.arange(len(counts)))


def score_interval(counts: ImageCounts) -> list[float] | None:
    """Return the score's 95% percentile interval. One image gives none."""
    return bootstrap_interval(_scorer(counts), len(counts)) if len(counts) > 1 else None


def difference_interval(first: ImageCounts, other: ImageCounts, level: float = 0.95) -> list[float] | None:
    """Return the interval of the `other` score less the `first`, on the same images in the same order.

    Both are scored on each draw of images, so what makes an image hard for both cancels.
    """
    if len(first) < 2:
        return None
    first_score, other_score = _scorer(first), _scorer(other)
    return bootstrap_interval(lambda chosen: other_score(chosen) - first_score(chosen), len(first), level)
