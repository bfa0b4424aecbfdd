"""The interface of a task. A new task is one folder and one line in `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..backbones.conversion import Head
from ..core.output_folder import OutputFolder
from ..core.storage import Json
from ..core.validation import checked_size, require_between
from ..data.loading import Data
from ..data.options import DataOptions, MaskOptions
from ..data.rows import Row
from ..models import LocalityImageProcessor
from ..protocols.options import EvaluationOptions
from ..reports.card import CardSection
from ..reports.cells import cell_text
from ..reports.section import Section
from ..trainer.trainer import LocalityTrainer
from ..transforms.collator import TaskCollator


class Settings(Protocol):
    """A recipe, as a task reads it."""

    def __getitem__(self, name: str) -> Any:
        """Return a key's value, or its default."""

    def given(self, owner: type | str) -> Json:
        """Return the keys that were set of one dataclass, or of `"config"`."""

    def data_options(self) -> DataOptions: ...


@dataclass
class Setup:
    """All that a run trains with."""

    data: Data
    model: PreTrainedModel
    collator: TaskCollator
    trainer_class: Callable[..., LocalityTrainer] = LocalityTrainer


@dataclass(kw_only=True, frozen=True)
class PredictionOptions:
    """How to predict.

    Attributes:
        top_k: Labels per photo, for a classifier.
        batch_size: Photos per forward pass, for a classifier.
        tile_size: Segment in tiles of this size. Very large photos always are.
        input_size: Feed photos at this shorter side, or height and width. Smaller is faster.
        average_flips: Also segment each photo's mirror image, and average the two. It takes twice as long.
        device: By default the accelerator, if there is one.
        bf16: Run under bfloat16 autocast.
    """

    top_k: int = 1
    batch_size: int = 16
    tile_size: int | Sequence[int] | None = None
    input_size: int | Sequence[int] | None = None
    average_flips: bool = False
    device: str | None = None
    bf16: bool = False

    def __post_init__(self) -> None:
        require_between(self, 1, torch.inf, "top_k", "batch_size")
        if self.tile_size is not None:
            checked_size("tile_size", self.tile_size)


class Task(ABC):
    """All that differs between one kind of training and another.

    Attributes:
        head: The model that it trains.
        option_classes: Dataclasses whose fields are its own recipe keys.
        config_keys: The config fields that only its recipes may set.
        card: Its part of the model card, which also names its scores.
        other_scores: What else its evaluations log.
    """

    head: Head
    option_classes: tuple[type, ...] = ()
    config_keys: tuple[str, ...] = ()
    card: CardSection
    other_scores: tuple[str, ...] = ("loss",)

    @property
    def main_score(self) -> str:
        return next(iter(self.card.scores))

    def owns(self, auto_class: str, config: PreTrainedConfig) -> bool:
        """Say whether a model that `auto_class` builds from `config` is one of this task's."""
        return auto_class == self.head.auto_class

    @abstractmethod
    def set_up(self, settings: Settings) -> Setup:
        """Load the data, and build the model and the collator."""

    def report_sections(self, results: Json, config: PreTrainedConfig) -> list[Section]:
        """Return the sections that open a run's report, where its scorer gives no `Review`."""
        titles = {f"eval_{name}": title for name, title in self.card.scores.items()}
        rows = [[title, cell_text(results[key])] for key, title in titles.items() if key in results]
        text = f"On {results['eval_samples']} images."
        return [Section("Scores", text, table=[["Score", "Value"], *rows])] if rows else []


class SupervisedTask(Task):
    """A task whose models have a head, and so can be scored and can predict."""

    @abstractmethod
    def evaluate(
        self,
        model: PreTrainedModel,
        processor: LocalityImageProcessor,
        data: DataOptions,
        masks: MaskOptions,
        options: EvaluationOptions,
    ) -> Json:
        """Score a trained model on labelled data. A `Review` under `review` becomes the report."""

    @abstractmethod
    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[Any]:
        """Yield one prediction per row, in order."""

    @abstractmethod
    def write_predictions(self, predictions: Iterable[Any], config: PreTrainedConfig, output: OutputFolder) -> Path:
        """Write what `predict` yields, and return the file or folder to look at. Refuse `output` before taking one."""
