"""Holds a trained model's scores by class and its training curves, from which its report is written."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from ..core.provenance import Provenance
from .image_log import ImageLog

NO_SCORE = "There is no score, because no image was held out from training."
SCORE_TITLES = {
    "accuracy": "Top-1 accuracy",
    "mean_iou": "Mean IoU",
    "single_mean_iou": "Mean IoU on single images",
    "pixel_accuracy": "Pixel accuracy",
    "knn_accuracy": "k-NN accuracy",
    "corloc": "CorLoc",
}


def titles_of(*scores: str) -> dict[str, str]:
    return {score: SCORE_TITLES[score] for score in scores}


class Curves(NamedTuple):
    """A run's losses and main score, each by training step."""

    training_loss: dict[int, float]
    evaluation_loss: dict[int, float]
    score: dict[int, float]
    samples: int | None = None  # the number of images that the evaluations during training scored

    @classmethod
    def of(cls, log_history: Sequence[Mapping[str, Any]], score: str) -> Self:
        """Read the curves from the Trainer's `state.log_history`."""

        def curve(name: str) -> dict[int, Any]:
            return {entry["step"]: entry[name] for entry in log_history if name in entry}

        samples = min(curve("eval_samples").values(), default=None)
        return cls(curve("loss"), curve("eval_loss"), curve(f"eval_{score}"), samples)


@dataclass(kw_only=True)
class Review:
    """One model's scores on one split. The task's scorer fills in everything that differs between tasks."""

    results: Mapping[str, Any]  # what the scorer's `compute` returned
    score: str  # the name of the main score in `results`
    class_names: Sequence[str]
    class_title: str  # the name of the score that each class has, such as "IoU"
    class_scores: Sequence[float | None]  # by class id; None for a class that does not occur
    unit: str  # what is classified: "pixels" or "images"
    suspect_below: float  # an image that scores under this share of the median may be labelled wrongly
    thumbnail_text: str = ""  # explains the pictures of the worst and the typical images
    thumbnail_legend: Sequence[tuple[str, str]] = ()  # their colours, if these are not those of the classes
    log: ImageLog
    guess: int | None = None  # for a classifier, the commonest class; always answering it is the score to beat
    curves: Curves = field(default_factory=lambda: Curves({}, {}, {}))
    provenance: Provenance | None = None

    @cached_property
    def _predictions(self) -> dict[int, Counter[int]]:
        """For each true class, how often each class was predicted."""
        predictions: dict[int, Counter[int]] = defaultdict(Counter)
        for (truth, prediction), count in self.log.confusion.items():
            predictions[truth][prediction] = count
        return predictions

    @cached_property
    def shares(self) -> list[float]:
        """Each class's share of the labelled pixels or images."""
        total = self.log.confusion.total()
        return [self._predictions[index].total() / total for index in range(len(self.class_names))]

    @cached_property
    def worst_first(self) -> dict[int, float]:
        """The score of each class that occurs in the labels, by class id, from the lowest to the highest."""
        scores = [(score or 0.0, index) for index, score in enumerate(self.class_scores) if self.shares[index]]
        return {index: score for score, index in sorted(scores)}

    def confusion_rate(self, truth: int, prediction: int) -> float:
        return self._predictions[truth][prediction] / max(self._predictions[truth].total(), 1)

    def commonest_mistake(self, truth: int) -> int | None:
        mistakes = [index for index, _ in self._predictions[truth].most_common(2) if index != truth]
        return mistakes[0] if mistakes else None
