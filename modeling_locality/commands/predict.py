"""Predicts labels or masks for images."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..backbones.loading import ModelSource, announce
from ..core.errors import UserError
from ..core.options import parse_options
from ..core.output_folder import OutputFolder
from ..core.progress import progress, read_ahead
from ..data.inputs import ImageInput, find_images
from ..data.options import DataOptions
from ..tasks.registry import open_task_model
from ..tasks.task import PredictionOptions, SupervisedTask
from ..transforms.photos import Intensity
from . import NOT_FOR_PREDICTING


class Predictions(Iterator[Any]):
    """An iterator that computes one prediction per image on demand. It can be consumed, or saved, only once."""

    def __init__(
        self, task: SupervisedTask, config: PreTrainedConfig, options: PredictionOptions, predictions: Iterator[Any]
    ) -> None:
        self._task = task
        self._config = config
        self._options = options
        self._predictions = predictions

    def __next__(self) -> Any:
        return next(self._predictions)

    def __repr__(self) -> str:
        return "<lazy predictions: iterate over them, make a list of them, or call save(output_dir)>"

    def save(self, output_dir: str | os.PathLike, *, format: str | None = None, save_confidence: bool = False) -> Path:
        """Write the remaining predictions, as `locality predict` does, and return the file or folder to look at.

        Args:
            output_dir: Where the files go.
            format: Also write a segmenter's masks as polygons to correct: `labelme` or `coco`.
            save_confidence: Also write a segmenter's confidence in each pixel, as a grey picture.
        """
        options = replace(
            self._options,
            format=format or self._options.format,
            save_confidence=save_confidence or self._options.save_confidence,
        )
        self._task.check_outputs(options)
        return self._task.write_predictions(self, self._config, OutputFolder(output_dir), options)


def predict(model: ModelSource, images: ImageInput, **options: Any) -> Predictions:
    """Yield one prediction per image, in order, as `locality predict` does.

    Args:
        model: A classifier or a segmenter: a Hub id, a folder, a model, or a folder that `export` wrote.
        images: A Hub id, folder or zip; one image or a list of them (PIL, path, or a height x width x channels array);
            a Dataset; or ready `pixel_values`.
        options: The command's flags, such as `top_k`, `tile_size`, `batch_size`, `device` or `bf16`.

    Returns:
        An iterator, whose `save(output_dir)` writes the command's files. A classifier's predictions have `labels` and
        `scores`. A segmenter's have `mask`, an array of class ids at the photo's size, `confidence`, the winning
        class's probability at that size, and `overlay()`.
    """
    if "output_dir" in options:
        raise UserError("To write the files, call `predict(model, images).save(output_dir)`.")
    if images is None:
        raise UserError("`images` is None.")
    settings, data_options = parse_options(options, PredictionOptions, DataOptions, omit=NOT_FOR_PREDICTING)
    task, loaded, processor = open_task_model(model, settings)
    task.check_outputs(settings)
    announce(loaded, bf16=settings.bf16)
    found = find_images(images, part="all", trained=Intensity.of(processor), options=data_options)
    found = found.for_model(processor, choose_window=False)
    # A generator is not read ahead, since it may be a camera that reuses its buffer or waits for the last prediction.
    rows = progress(found if found.count is None else read_ahead(found), "Predicting", found.count)
    return Predictions(task, loaded.config, settings, task.predict(loaded, processor, rows, settings))
