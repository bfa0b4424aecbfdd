"""The contents of a run's `run.json`."""

from typing import Any, NotRequired, TypedDict

DATA_VERSION = 3


class Holdout(TypedDict):
    """The share of a data set's training split that a run scored, and did not train on."""

    data: str
    fraction: float


class RunRecord(TypedDict):
    """What the model card says about a run, and what must stay the same for the run to resume.

    Attributes:
        recipe: The recipe keys that decide the result, without local paths.
        dataset: The data set's Hub id, if it has one.
        data_name: What to call a data set that has no Hub id.
        base_model: The Hub id of the checkpoint that the run started from, if it has one.
        conditions: Facts outside the recipe that change the result, such as the number of processes.
        data_version: The version of the rules that the data was read by. Runs of format 1 lack it.
    """

    recipe: dict[str, Any]
    dataset: str | None
    data_name: str
    eval_split: str
    base_model: str | None
    holdout: Holdout | None
    license: str | None
    conditions: dict[str, int | str | None]
    precision: NotRequired[str]
    data_version: NotRequired[int]
