"""Bootstrap confidence intervals over images, for scores that are a mean over classes of hits / total."""

from collections.abc import Callable, Sequence

import numpy as np

# Each image has rows of (class, hits, total). For mIoU these are intersections and unions. Accuracy is a single class.
ImageCounts = Sequence[np.ndarray]
Statistic = Callable[[np.ndarray], float]  # takes the indices of some images, which may repeat


def hit_counts(hits: Sequence[bool]) -> ImageCounts:
    """Return the counts for accuracy, given whether each image was classified correctly."""
    return [np.array([[0, hit, 1]]) for hit in hits]


def _score_function(counts: ImageCounts) -> Statistic:
    classes, hits, totals = np.concatenate(counts).T
    image_of_row = np.repeat(np.arange(len(counts)), [len(rows) for rows in counts])

    def score(images: np.ndarray) -> float:
        repeats = np.bincount(images, minlength=len(counts))[image_of_row]
        class_hits = np.bincount(classes, repeats * hits)
        class_totals = np.bincount(classes, repeats * totals)
        return float(np.mean(class_hits[class_totals > 0] / class_totals[class_totals > 0]))

    return score


def bootstrap_interval(statistic: Statistic, count: int, level: float = 0.95) -> list[float]:
    """Return the percentile interval of `statistic` over 1,000 resamples of `count` images."""
    from scipy.stats import bootstrap  # scipy is slow to import

    batch = max(1, 2**21 // count)  # limits the number of resampled indices in memory
    options = {"n_resamples": 1000, "batch": batch, "method": "percentile", "rng": 0}
    result = bootstrap((np.arange(count),), statistic, confidence_level=level, **options)
    return [float(end) for end in result.confidence_interval]


def score_of(counts: ImageCounts) -> float:
    return _score_function(counts)(np.arange(len(counts)))


def score_interval(counts: ImageCounts) -> list[float] | None:
    """Return the score's 95% interval, or None for a single image."""
    return bootstrap_interval(_score_function(counts), len(counts)) if len(counts) > 1 else None


def difference_interval(first: ImageCounts, other: ImageCounts, level: float = 0.95) -> list[float] | None:
    """Return the paired interval of the `other` score minus the `first`. Both list the same images in the same order.

    Both models are scored on each resample, so an image that is hard for both does not widen the interval.
    """
    if len(first) < 2:
        return None
    first_score = _score_function(first)
    other_score = _score_function(other)
    return bootstrap_interval(lambda images: other_score(images) - first_score(images), len(first), level)
