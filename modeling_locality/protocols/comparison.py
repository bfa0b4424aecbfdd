"""Several models' scores on the same images, each against the first's."""

from collections.abc import Sequence

from ..core.errors import UserError
from ..core.storage import Json
from ..metrics.intervals import difference_interval
from ..metrics.titles import SCORE_TITLES
from .scored import Scored

_COMPARED = (*SCORE_TITLES, "top5_accuracy")


def _require_comparable(first: Scored, other: Scored) -> None:
    def differs(*names: str) -> bool:
        return any(first.record.get(name) != other.record.get(name) for name in names)

    name, first_name = other.record["model"], first.record["model"]
    if other.main_score != first.main_score:
        raise UserError(f"{name} has another task than {first_name}. Compare their features with `--protocol`.")
    if differs("split", "samples"):
        raise UserError(
            f"{name} was scored on other images than {first_name}, as they held out different ones. Give data that "
            "neither trained on."
        )
    if differs("num_pixels") or len(first.counts) != len(other.counts):
        raise UserError(
            f"{name} ignores other pixels than {first_name}. Give the `--ignore_index` that both should use."
        )


def _outcome(interval: Sequence[float] | None) -> str:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "no clear difference"
    return "better" if interval[0] > 0 else "worse"


def compared(scores: Sequence[Scored]) -> list[Json]:
    """Return each record with its `difference` from the first, and for the main score its interval and `outcome`."""
    first, records = scores[0], []
    for other in scores:
        _require_comparable(first, other)
        names = [name for name in (first.main_score, *_COMPARED) if name in other.record and name in first.record]
        interval = difference_interval(first.counts, other.counts)
        comparison = {
            "difference": {name: other.record[name] - first.record[name] for name in names},
            "difference_interval": {first.main_score: interval},
            "outcome": None if other is first else _outcome(interval),
        }
        records.append(other.record | comparison)
    return records
