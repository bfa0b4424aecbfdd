"""Measuring locality at each evaluation, under any Trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import BaseImageProcessor, PreTrainedModel, TrainingArguments
from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerControl, TrainerState

from ..analysis.measuring import AnalysisOptions, measure_locality
from ..analysis.result import Analysis
from ..backbones.loading import load_pretrained
from ..backbones.tracing import LayoutHints
from ..core.compat import calling_objects
from ..core.files import HISTORY_FILE
from ..core.output_folder import OutputFolder
from ..core.storage import read_record
from ..data.inputs import ImageInput, Images, find_images
from ..metrics.locality_accumulator import LOWEST_HEAD_FIGURES
from ..reports.analysis_result import AnalysisResult
from ..transforms.photos import Intensity
from .checkpoints import restored_step
from .parallel import whole_model

_KEPT = (*LOWEST_HEAD_FIGURES, "max_outlier_fraction", "mad", "entropy", "outlier_fraction")


class LocalityCallback(TrainerCallback):
    """Adds `min_mad`, `mean_mad`, `mean_entropy` and `max_outlier_fraction` to each evaluation's metrics.

    MAD is a head's mean attention distance. `min_raw_mad` is `min_mad` without renormalising over the patches. Both
    come with the share of their head's attention that goes to the query's own patch and to the prefix tokens, as in
    `min_mad_self_attention` and `min_mad_prefix_attention`.

    Each block, counted from 1, adds its means over the heads: `block_1/mad`, `block_1/entropy`,
    `block_1/outlier_fraction` and, if it has the Gaussian bias, `block_1/bias_strength`. Loggers get all of these,
    wherever the callback stands in the list.

    The callback runs the model on a fixed sample, which is the same on every process. It keeps every head's figures
    in `history` and in `locality_history.json`. The entries of a named evaluation set have that name as `eval_set`.

    Args:
        images: Anything that `analyze` takes as data. By default, the evaluation set.
        num_images: The size of the sample.
        batch_size: The number of images in each of the callback's forward passes.
        scores: The evaluation's own scores to keep in the history, if it has them.
        blocks, grid, num_prefix_tokens: As for `analyze`, where a forward pass leaves a model's layout open.
    """

    def __init__(
        self,
        images: ImageInput = None,
        *,
        num_images: int = 256,
        batch_size: int = 16,
        scores: Sequence[str] = ("accuracy", "mean_iou", "knn_accuracy"),
        blocks: Sequence[nn.Module] | None = None,
        grid: Sequence[int] | None = None,
        num_prefix_tokens: int | None = None,
    ) -> None:
        self.hints = LayoutHints(blocks=blocks and list(blocks), grid=grid, num_prefix_tokens=num_prefix_tokens)
        self.images = None if images is None else find_images(images, num_images).replayable()
        self.num_images = num_images
        self.batch_size = batch_size
        self.scores = scores
        self.history: list[dict[str, Any]] = []
        self.result: Analysis | None = None
        self._holds_earlier_weights = False

    def measure(self, model: PreTrainedModel, processor: BaseImageProcessor | None, images: Images) -> Analysis:
        """Analyse the model as it is now. Under FSDP, every process must call this together."""
        pretrained = load_pretrained(whole_model(model), processor)
        if images is self.images:
            images = images.for_model(pretrained.stored_processor)
        else:
            images.intensity = Intensity.of(pretrained.stored_processor)  # as the collator reads the Trainer's rows
        options = AnalysisOptions(batch_size=self.batch_size, hints=self.hints)
        return AnalysisResult.of(measure_locality(pretrained, images, options))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        path = Path(args.output_dir, HISTORY_FILE)
        earlier = read_record(path)["evaluations"] if state.global_step and path.exists() else []
        self.history = [entry for entry in earlier if entry["step"] <= state.global_step]
        self._holds_earlier_weights = False

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._holds_earlier_weights = restored_step(args, state) is not None

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        # The Trainer puts its loggers before the user's callbacks, where they would miss what `on_log` adds.
        for handler in calling_objects():
            if isinstance(handler, CallbackHandler):
                handler.callbacks = sorted(handler.callbacks, key=lambda each: not isinstance(each, LocalityCallback))
                return

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **kwargs: Any
    ) -> None:
        # `on_evaluate` would come too late for the loggers. `logs` is the dict that `evaluate` goes on to return.
        prefix = next((key.removesuffix("_runtime") for key in logs if key.endswith("_runtime")), "train")
        if prefix == "train":
            return
        images = self.images
        if images is None:
            # An evaluation that a time budget cut short has no time for more images here either.
            count = min(self.num_images, logs.get(f"{prefix}_samples", self.num_images))
            images = Images(_rows_of(kwargs["eval_dataloader"]), "the evaluation sample", count)
        self.result = self.measure(kwargs["model"], kwargs.get("processing_class"), images)
        figures = _figures(self.result)
        for record in (logs, state.log_history[-1]):
            record.update({f"{prefix}_{name}": value for name, value in figures.items()})

        if self._holds_earlier_weights:  # the best checkpoint was restored, and the history has its step already
            self.result.history = self.history
            return
        scores = {name: logs[f"{prefix}_{name}"] for name in self.scores if f"{prefix}_{name}" in logs}
        kept = {name: self.result.summary[name] for name in _KEPT}
        named = {} if prefix == "eval" else {"eval_set": prefix.removeprefix("eval_")}
        key = (state.global_step, named.get("eval_set"))
        self.history = [entry for entry in self.history if (entry["step"], entry.get("eval_set")) != key]
        self.history.append({"step": state.global_step, "epoch": state.epoch, **named, **scores, **kept})
        self.result.history = self.history
        if state.is_world_process_zero and state.max_steps:  # a lone `evaluate` must not replace a run's history
            OutputFolder(args.output_dir).write_record(HISTORY_FILE, {"evaluations": self.history})


def _figures(result: Analysis) -> dict[str, float]:
    """Return the figures to log: those of the whole model, and then each block's."""
    summary = result.summary
    figures = {name: summary[name] for name in LOWEST_HEAD_FIGURES}
    figures["mean_mad"] = float(np.concatenate(summary["mad"]).mean())
    figures["mean_entropy"] = result.mean_entropy
    figures["max_outlier_fraction"] = summary["max_outlier_fraction"]
    by_block = {name: summary[name] for name in ("mad", "entropy", "outlier_fraction")}
    by_block["bias_strength"] = result.gaussians.get("gaussian_strength", [])
    for name, blocks in by_block.items():
        for block, values in enumerate(blocks, 1):
            if np.size(values):  # A head's strength has the sign of its gate for every patch.
                figures[f"block_{block}/{name}"] = float(np.abs(values).mean())
    return figures


def _rows_of(loader: DataLoader) -> object:
    """Return the whole evaluation set behind a loader, and not one process's share of it."""
    rows = getattr(loader, "whole_dataset", loader.dataset)
    return getattr(rows, "dataset", rows) if isinstance(rows, IterableDataset) else rows
