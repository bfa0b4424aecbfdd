"""A trained model's scores, in the detail that its report and its advice need."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from ..core.storage import Json
from .image_log import ImageLog

SCORE_TITLES = {
    "accuracy": "Top-1 accuracy",
    "mean_iou": "Mean IoU",
    "pixel_accuracy": "Pixel accuracy",
    "knn_accuracy": "k-NN accuracy",
    "corloc": "CorLoc",
}


def titles_of(*scores: str) -> dict[str, str]:
    return {score: SCORE_TITLES[score] for score in scores}


class Curves(NamedTuple):
    """(step, value) pairs from a run's log."""

    training_loss: list[tuple[int, float]]
    evaluation_loss: list[tuple[int, float]]
    score: list[tuple[int, float]]

    samples: int | None = None  # how many images those evaluations scored

    @classmethod
    def of(cls, log_history: Sequence[Json], score: str) -> Self:
        def curve(name: str) -> list[tuple[int, float]]:
            return [(entry["step"], entry[name]) for entry in log_history if name in entry]

        samples = next((entry["eval_samples"] for entry in log_history if "eval_samples" in entry), None)
        return cls(curve("loss"), curve("eval_loss"), curve(f"eval_{score}"), samples)


@dataclass(kw_only=True)
class Review:
    """One model on one split.

    Attributes:
        score: The name of the main score in `results`.
        class_title: What `class_scores` are.
        class_scores: By id. None for a class that has none.
        unit: What is classified: `pixels` or `images`.
        suspect_below: An image that scores under this share of the median is worth a look at its labels.
    """

    results: Json
    score: str
    class_names: Sequence[str]
    class_title: str
    class_scores: Sequence[float | None]
    unit: str
    suspect_below: float
    log: ImageLog
    curves: Curves = field(default_factory=lambda: Curves([], [], []))

    @cached_property
    def _rows(self) -> dict[int, Counter[int]]:
        rows: dict[int, Counter[int]] = defaultdict(Counter)
        for (truth, prediction), count in self.log.confusion.items():
            rows[truth][prediction] = count
        return rows

    @cached_property
    def _total(self) -> int:
        return self.log.confusion.total()

    def share(self, index: int) -> float:
        return self._rows[index].total() / self._total

    def taken_for(self, truth: int, prediction: int) -> float:
        return self._rows[truth][prediction] / max(self._rows[truth].total(), 1)

    def commonest_mistake(self, index: int) -> int | None:
        return next((other for other, _ in self._rows[index].most_common(2) if other != index), None)

    @cached_property
    def worst_first(self) -> list[int]:
        """The classes that the scored images have."""
        scored = [index for index, score in enumerate(self.class_scores) if score is not None and self.share(index)]
        return sorted(scored, key=lambda index: self.class_scores[index] or 0)

    @property
    def opening(self) -> str:
        interval = self.results.get(f"{self.score}_interval")
        text = f"{SCORE_TITLES[self.score]} is {self.results[self.score]:.1%} on {self.results['samples']} images"
        text += f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})." if interval else "."
        worst = self.worst_first[0]
        mistake = self.commonest_mistake(worst)
        if mistake is None:
            return text
        return (
            f"{text} The worst class is “{self.class_names[worst]}”, at {self.class_scores[worst]:.1%} "
            f"{self.class_title}. It is most often mistaken for “{self.class_names[mistake]}” "
            f"({self.taken_for(worst, mistake):.0%} of its {self.unit})."
        )
