"""The interface of a task. A new task is one folder and one line in `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import PositiveInt
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from ..analysis.protocols.options import EvaluationOptions
from ..analysis.protocols.scored import Scored
from ..backbones.conversion import Head
from ..backbones.exported import Tiling
from ..backbones.loading import ModelSource
from ..core.errors import UserError
from ..core.options import Options, Size, require_choice
from ..data.loading import Data, load_labelled
from ..data.options import DataOptions, MaskOptions
from ..data.rows import Row
from ..metrics.review import Review
from ..models import LocalityImageProcessor
from ..reports.card import CardSection
from ..reports.formatting import cell_text
from ..reports.page import Section
from ..training.trainer import LocalityTrainer
from ..transforms.collator import TaskCollator
from .polygons import POLYGON_WRITERS
from .prediction_folder import PredictionWriter
from .settings import Settings


@dataclass
class Setup:
    """What a task gives a run to train with."""

    data: Data
    model: PreTrainedModel
    collator: TaskCollator
    callbacks: list[TrainerCallback] = field(default_factory=list)
    loss: Callable[..., torch.Tensor] | None = None  # the Trainer's `compute_loss_func`; by default the model's own
    trainer_class: type[LocalityTrainer] = LocalityTrainer
    finish: Callable[[TrainerState], None] | None = None  # changes the trained model before it is saved and scored
    count_used_images: Callable[[TrainerState], int] | None = None  # for a run that may end before it has used all


@dataclass(kw_only=True, frozen=True)
class PredictionOptions(Options):
    """How to predict.

    Attributes:
        top_k: Labels per photo, for a classifier.
        batch_size: Photos per forward pass, for a classifier.
        tile_size: Segment in tiles of this size. Very large photos always are.
        input_size: Feed photos at this shorter side, or height and width. Smaller is faster.
        average_flips: Also segment each photo's mirror image, and average the two. It takes twice as long.
        merge_tokens: Merge this share of a segmenter's patch tokens in its later blocks, to save time. Try 0.5.
        format: Also write masks, or the maps of `classification/fast`, as polygons to correct: labelme or coco.
        save_confidence: Also write a segmenter's confidence in each pixel, as a grey picture.
        save_heatmaps: Also write where a classifier finds each photo's likeliest class, as a picture.
        overwrite: Delete the predictions that the output folder holds, instead of adding to them.
        device: By default the accelerator, if there is one.
        bf16: Run under bfloat16 autocast.
    """

    top_k: PositiveInt = 1
    batch_size: PositiveInt = 16
    tile_size: Size | None = None
    input_size: int | Sequence[int] | None = None
    average_flips: bool = False
    merge_tokens: float = 0.0
    format: str | None = None
    save_confidence: bool = False
    save_heatmaps: bool = False
    overwrite: bool = False
    device: str | None = None
    bf16: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format is not None:
            require_choice("format", self.format, POLYGON_WRITERS)


class Task(ABC):
    """All that differs between one kind of training and another."""

    head: Head  # the model that it trains
    options_class: type  # a dataclass of dataclasses, whose fields are the recipe keys that only this task has
    config_keys: tuple[str, ...] = ()  # the config fields that only its recipes may set
    card: CardSection  # its part of the model card, which also names its scores
    other_scores: tuple[str, ...] = ("loss",)  # the scores that its evaluations log and that the card leaves out

    @property
    def main_score(self) -> str:
        return next(iter(self.card.scores))

    def owns(self, auto_class: str, config: PreTrainedConfig) -> bool:
        """Say whether a model that `auto_class` builds from `config` is one of this task's."""
        return auto_class == self.head.auto_class

    def load_data(self, settings: Settings) -> Data:
        """Load the data that a run trains on and scores."""
        return load_labelled(settings.data)

    @abstractmethod
    def set_up(self, settings: Settings, args: TrainingArguments) -> Setup:
        """Load the data, and build the model and the collator."""

    def add_pictures(self, review: Review, model: ModelSource, processor: LocalityImageProcessor) -> None:
        """Add to a review the pictures that need further passes through the model."""
        return

    def report_sections(self, results: dict[str, Any], config: PreTrainedConfig) -> list[Section]:
        """Return the sections that open a run's report if the task's scorer gives no `Review`."""
        table = [["Score", "Value"]]
        for name, title in self.card.scores.items():
            if f"eval_{name}" in results:
                table.append([title, cell_text(results[f"eval_{name}"])])
        if len(table) == 1:
            return []
        return [Section("Scores", f"On {results['eval_samples']} images.", table=table)]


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
    ) -> Scored:
        """Score a trained model on labelled data."""

    def merging_tokens(self, model: PreTrainedModel, share: float) -> PreTrainedModel:
        """Return a faster stand-in for the model, which merges this share of its patch tokens."""
        raise UserError("`merge_tokens` applies to segmenters. Leave it out for this model.")

    def tiling(self, model: PreTrainedModel, processor: LocalityImageProcessor) -> Tiling | None:
        """Return how `predict` cuts up a large photo, if it does."""
        return None

    def check_outputs(self, model: PreTrainedModel, options: PredictionOptions) -> None:
        """Refuse options that ask for files that this model cannot give."""
        if options.save_heatmaps:
            raise UserError("`save_heatmaps` applies to classifiers. Leave it out for this model.")

    @abstractmethod
    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[Any]:
        """Yield one prediction per row, in order."""

    @abstractmethod
    def prediction_writer(self, config: PreTrainedConfig, options: PredictionOptions) -> PredictionWriter:
        """Return what turns the predictions that `predict` yields into files."""
