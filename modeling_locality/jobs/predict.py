"""`predict`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..backbones.loading import ModelSource
from ..core.progress import progress
from ..data.decoding.photos import PHOTO_SUFFIXES
from ..data.loading import load_photos
from ..data.options import DataOptions
from ..data.rows import Row, Rows
from ..tasks.registry import open_task_model
from ..tasks.task import PredictionOptions, SupervisedTask
from .options import require_known, values_of

NOT_FOR_PREDICTING = ("data", "train_split", "holdout_fraction", "label_column", "class_names", "max_train_samples")


class Predictions(Iterator[Any]):
    """One prediction per image, each computed when it is asked for. Go through them once, or `save` them."""

    def __init__(self, task: SupervisedTask, config: PreTrainedConfig, predictions: Iterator[Any]) -> None:
        self._task, self._config, self._predictions = task, config, predictions

    def __next__(self) -> Any:
        return next(self._predictions)

    def save(self, output_dir: str | os.PathLike) -> Path:
        """Write the predictions still to come, as `locality predict` does, and return the file or folder to look at."""
        return self._task.write_predictions(self, self._config, Path(output_dir).expanduser())


def _from_several(names: Sequence[str], sources: Sequence[Rows]) -> Iterator[Row]:
    """Each row's name starts with its folder's, since two folders may hold the same file names."""
    for name, rows in zip(names, sources, strict=True):
        path = Path(name).resolve()
        folder = path.parent.name if path.suffix.lower() in PHOTO_SUFFIXES else path.name
        yield from (row | {"name": f"{folder or '.'}/{row['name']}"} for row in rows)


def predict(model: ModelSource, images: Sequence[str], **options: Any) -> Predictions:
    """Yield one prediction per image, in order."""
    require_known(options, PredictionOptions, DataOptions, omit=NOT_FOR_PREDICTING)
    settings = PredictionOptions(**values_of(PredictionOptions, options))
    task, loaded, processor = open_task_model(model, settings.device)
    reading = values_of(DataOptions, options)
    sources = [load_photos(DataOptions(data=name, **reading), "all").rows["all"] for name in images]
    rows = progress(sources[0] if len(sources) == 1 else _from_several(images, sources), "Predicting")
    return Predictions(task, loaded.config, task.predict(loaded, processor, rows, settings))
