"""One model's scores, and their comparison with other models' scores on the same images."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.errors import UserError
from ...data.decoding.masks import MaskFormat
from ...metrics.intervals import ImageCounts, difference_interval, score_interval
from ...metrics.review import SCORE_TITLES, Review
from ...models import LocalityImageProcessor


class Scored(NamedTuple):
    """The result of evaluating one model."""

    record: dict[str, Any]  # the contents of `results.json`; each task and protocol chooses its own keys
    main_score: str  # the key of the score that models are compared by
    counts: ImageCounts  # each image's part in the main score, from which intervals are bootstrapped
    review: Review | None = None  # the per-class results and worst images, if the model's own head was scored

    @classmethod
    def with_interval(cls, record: dict[str, Any], main_score: str, counts: ImageCounts) -> "Scored":
        return cls(record | {f"{main_score}_interval": score_interval(counts)}, main_score, counts)


def mask_details(processor: LocalityImageProcessor, mask_format: MaskFormat) -> dict[str, object]:
    """Return the settings that must be equal for two segmentation scores to be comparable."""
    return {
        "scored_at": "each mask's own size, from one confusion matrix",
        "input_size": dict(processor.size) if processor.do_resize else "each photo's own size",
        "mask_format": dataclasses.asdict(mask_format),
    }


def compared(scores: Sequence[Scored]) -> list[dict[str, Any]]:
    """Return each record with its `difference` from the first, and the main score's interval and `outcome`."""
    first = scores[0]
    records = []
    for other in scores:
        _require_comparable(first, other)
        differences = {}
        for name in (first.main_score, *SCORE_TITLES, "top5_accuracy"):
            if name in other.record and name in first.record:
                differences[name] = other.record[name] - first.record[name]
        interval = difference_interval(first.counts, other.counts)
        comparison = {
            "difference": differences,
            "difference_interval": {first.main_score: interval},
            "outcome": None if other is first else _outcome(interval),
        }
        records.append(other.record | comparison)
    return records


def _require_comparable(first: Scored, other: Scored) -> None:
    def differs(key: str) -> bool:
        return first.record.get(key) != other.record.get(key)

    name = other.record["model"]
    first_name = first.record["model"]
    if other.main_score != first.main_score:
        raise UserError(f"{name} has another task than {first_name}. Compare their features with `--protocol`.")
    if differs("split") or differs("samples"):
        raise UserError(
            f"{name} was scored on other images than {first_name}, as they held out different ones. Give data that "
            "neither trained on."
        )
    if differs("num_pixels") or len(first.counts) != len(other.counts):
        raise UserError(f"{name} ignores other pixels than {first_name}. Give one `--ignore_index` for both.")


def _outcome(interval: Sequence[float] | None) -> str:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "no clear difference"
    return "better" if interval[0] > 0 else "worse"
