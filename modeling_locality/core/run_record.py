"""What a run records about itself: `run.json`, and the photos that it has seen."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from .errors import blaming_input
from .storage import read_record, write_record

DATA_VERSION = 4
_HASH_FIELDS = ("trained", "held_out", "sparse_labels")

Conditions = dict[str, int | str | None]


class Holdout(TypedDict):
    """The share of a data set's training split that a run scored, and did not train on. It may be 0."""

    fraction: float
    # Up to `data_version` 3, a run recorded where its data was, and not which photos it held out.
    data: NotRequired[str]
    unlabeled_data: NotRequired[str]


class RunRecord(TypedDict):
    """What the model card says about a run, and what must stay the same for the run to resume."""

    recipe: dict[str, Any]  # the keys that decide the result, without local paths
    dataset: str | None  # the data set's Hub id
    data_name: str  # what to call a data set that has no Hub id
    eval_split: str
    base_model: str | None  # the Hub id of the checkpoint that the run started from
    holdout: Holdout | None
    license: str | None
    conditions: Conditions  # what else changes the result, such as the number of processes
    precision: NotRequired[str]
    data_stamp: NotRequired[str | None]  # a hash of the data files' sizes and times, when they last matched the run
    recipe_name: NotRequired[str | None]  # such as `segmentation/fast`
    model_name: NotRequired[str | None]  # what reports call the checkpoint that the run started from
    data_version: NotRequired[int]  # the format of the release that started the run; runs of format 1 lack it


@dataclass(kw_only=True, frozen=True)
class SeenPhotos:
    """The photos that a run trained on and held out, as hashes of their contents. It holds no names or paths.

    Attributes:
        holdout_fraction: The share that was held out, or None if the data had a split of its own to score.
        holdout_name: What reports call the held-out photos.
        sparse_labels: The hashes of the labels that were read as clicks or scribbles.
    """

    trained: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()
    sparse_labels: frozenset[str] = frozenset()
    holdout_fraction: float | None = None
    holdout_name: str = ""

    def __or__(self, other: "SeenPhotos") -> "SeenPhotos":
        """Return what either run has seen, so that two models can be scored on the same photos."""
        described = self if self.held_out else other
        return SeenPhotos(
            trained=self.trained | other.trained,
            held_out=self.held_out | other.held_out,
            sparse_labels=self.sparse_labels | other.sparse_labels,
            holdout_fraction=described.holdout_fraction,
            holdout_name=described.holdout_name,
        )

    def save(self, path: Path) -> None:
        record = dict(vars(self))
        for name in _HASH_FIELDS:
            record[name] = " ".join(sorted(record[name]))
        write_record(path, record)

    @classmethod
    def load(cls, path: Path) -> "SeenPhotos":
        record = read_record(path)
        with blaming_input(f"{path} is damaged", KeyError, AttributeError):
            hashes = {name: frozenset(record[name].split()) for name in _HASH_FIELDS}
            return cls(**hashes, holdout_fraction=record["holdout_fraction"], holdout_name=record["holdout_name"])
