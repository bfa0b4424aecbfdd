"""The contents of a run's `run.json`."""

from typing import Any, NotRequired, TypedDict

DATA_VERSION = 3


class Holdout(TypedDict):
    """The share of a data set's training split that a run scored, and did not train on. It may be 0."""

    data: str
    fraction: float
    unlabeled_data: NotRequired[str]  # its photos without masks were left out before the holdout was chosen


class RunRecord(TypedDict):
    """What the model card says about a run, and what must stay the same for the run to resume."""

    recipe: dict[str, Any]  # the keys that decide the result, without local paths
    dataset: str | None  # the data set's Hub id
    data_name: str  # what to call a data set that has no Hub id
    eval_split: str
    base_model: str | None  # the Hub id of the checkpoint that the run started from
    holdout: Holdout | None
    license: str | None
    conditions: dict[str, int | str | None]  # what else changes the result, such as the number of processes
    precision: NotRequired[str]
    data_version: NotRequired[int]  # the version of the rules that the data was read by; runs of format 1 lack it
