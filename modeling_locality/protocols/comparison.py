"""Several models' scores on the same images, each against the first's."""

from collections.abc import Sequence

from ..core.errors import UserError
from ..core.storage import Json
from ..metrics.intervals import difference_interval
from ..metrics.titles import SCORE_TITLES
from .scored import Scored

_COMPARED = (*SCORE_TITLES, "top5_accuracy")


def _require_comparable(first: Scored, other: Scored) -> None:
    names = other.record["model"], first.record["model"]
    if other.main_score != first.main_score:
        raise UserError("{} has another task than {}. Compare their features with `--protocol`.".format(*names))
    images = [(each.record.get("split"), each.record["samples"], len(each.counts)) for each in (first, other)]
    if images[0] != images[1]:
        raise UserError(
            "{} was scored on other images than {}, as they held out or ignore different ones. Name a split with "
            "`--eval_split`.".format(*names)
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
