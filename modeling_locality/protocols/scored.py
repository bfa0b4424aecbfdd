"""One model's scores, with what it takes to compare them with another's."""

from typing import NamedTuple

from ..core.storage import Json
from ..metrics.intervals import ImageCounts, score_interval


class Scored(NamedTuple):
    """`counts` are those of each image behind the `main_score` of the `record`."""

    record: Json
    main_score: str
    counts: ImageCounts

    @classmethod
    def with_interval(cls, record: Json, main_score: str, counts: ImageCounts) -> "Scored":
        return cls(record | {f"{main_score}_interval": score_interval(counts)}, main_score, counts)
