"""Predicts labels or masks for images."""

import os
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import asdict, replace
from inspect import GEN_CLOSED, getgeneratorstate
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..analysis.features.disk_cache import digest
from ..backbones.exported import ExportedModel
from ..backbones.loading import ModelSource, announce
from ..backbones.spec import label_names
from ..core.errors import UserError
from ..core.options import parse_options
from ..core.output_folder import OutputFolder
from ..core.progress import progress, read_ahead
from ..data.inputs import ImageInput, find_images
from ..data.options import DataOptions
from ..data.rows import Row
from ..models import LocalityImageProcessor
from ..tasks.prediction_folder import Photo, PredictionFolder
from ..tasks.registry import open_task_model
from ..tasks.task import PredictionOptions, SupervisedTask
from ..transforms.photos import Intensity
from . import NOT_FOR_PREDICTING

# These options change which files are written, or where the model runs, but not a prediction.
_NEUTRAL_OPTIONS = ("batch_size", "format", "save_confidence", "save_heatmaps", "overwrite", "device")


class Predictions(Iterator[Any]):
    """An iterator that computes one prediction per image on demand. It can be consumed, or saved, only once."""

    def __init__(
        self,
        task: SupervisedTask,
        model: PreTrainedModel,
        processor: LocalityImageProcessor,
        rows: Iterable[Row],
        options: PredictionOptions,
    ) -> None:
        self._task = task
        self._model = model
        self._processor = processor
        self._options = options
        # The task reads the options at the first prediction, so those that `save` adds still reach it.
        self._pairs = _with_photos(lambda rows: task.predict(model, processor, rows, self._options), rows)

    def __next__(self) -> Any:
        return next(self._pairs)[1]

    def __repr__(self) -> str:
        return "<lazy predictions: iterate over them, make a list of them, or call save(output_dir)>"

    def save(
        self,
        output_dir: str | os.PathLike,
        *,
        format: str | None = None,
        save_confidence: bool = False,
        save_heatmaps: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Write the remaining predictions, as `locality predict` does, and return the file or folder to look at.

        Args:
            output_dir: Where the files go. They are added to those that the same model and options wrote there.
            format: Also write masks, or a patch head's maps, as polygons to correct: `labelme` or `coco`.
            save_confidence: Also write a segmenter's confidence in each pixel, as a grey picture.
            save_heatmaps: Also write where a classifier finds each photo's likeliest class, as a picture.
            overwrite: Delete the predictions that the folder holds, instead of adding to them.
        """
        if getgeneratorstate(self._pairs) == GEN_CLOSED:
            raise UserError("No predictions are left to save, since each is computed only once. Call `predict` again.")
        self._options = options = replace(
            self._options,
            format=format or self._options.format,
            save_confidence=save_confidence or self._options.save_confidence,
            save_heatmaps=save_heatmaps or self._options.save_heatmaps,
            overwrite=overwrite or self._options.overwrite,
        )
        self._task.check_outputs(self._model, options)
        writer = self._task.prediction_writer(self._model.config, options)
        maker = {name: repr(value) for name, value in asdict(options).items() if name not in _NEUTRAL_OPTIONS}
        folder = PredictionFolder(OutputFolder(output_dir), writer, {"model": self._model_digest(), **maker})
        return folder.add(self._pairs, options.overwrite)

    def _model_digest(self) -> str:
        model = self._model
        weights = model.graph_digests() if isinstance(model, ExportedModel) else model.state_dict().values()
        return digest(label_names(model.config), self._processor.to_json_string(), *weights)


def _with_photos(predict_rows: Callable[[Iterable[Row]], Iterator[Any]], rows: Iterable[Row]) -> Generator[tuple]:
    """Yield each row's `Photo` with its prediction. A task may read several rows before it predicts the first."""
    waiting: deque[Photo] = deque()

    def note(row: Row) -> Row:
        pixels = row["image"].permute(1, 2, 0) if "image" in row else row["pixel_values"].float()
        waiting.append(Photo(row["name"], zlib.crc32(pixels.contiguous().numpy(force=True).data)))
        return row

    for prediction in predict_rows(map(note, rows)):
        yield waiting.popleft(), prediction


def predict(model: ModelSource, images: ImageInput, **options: Any) -> Predictions:
    """Yield one prediction per image, in order, as `locality predict` does.

    Args:
        model: A classifier or a segmenter: a Hub id, a folder, a model, or a folder that `export` wrote.
        images: A Hub id, folder or zip; one image or a list of them (PIL, path, or a height x width x channels array);
            a Dataset; or ready `pixel_values`.
        options: The command's flags, such as `top_k`, `tile_size`, `batch_size`, `device` or `bf16`.

    Returns:
        An iterator, whose `save(output_dir)` writes the command's files. A classifier's predictions have `labels`,
        `scores` and `heatmap(label)`. A segmenter's have `mask`, an array of class ids at the photo's size,
        `confidence`, the winning class's probability at that size, `doubt` and `overlay()`.
    """
    if "output_dir" in options:
        raise UserError("To write the files, call `predict(model, images).save(output_dir)`.")
    if images is None:
        raise UserError("`images` is None.")
    settings, data_options = parse_options(options, PredictionOptions, DataOptions, omit=NOT_FOR_PREDICTING)
    task, loaded, processor = open_task_model(model, settings)
    task.check_outputs(loaded, settings)
    announce(loaded, bf16=settings.bf16)
    found = find_images(images, part="all", trained=Intensity.of(processor), options=data_options)
    found = found.for_model(processor, choose_window=False)
    # A generator is not read ahead, since it may be a camera that reuses its buffer or waits for the last prediction.
    rows = progress(found if found.count is None else read_ahead(found), "Predicting", found.count)
    return Predictions(task, loaded, processor, rows, settings)
