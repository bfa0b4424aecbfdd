"""Exports a model to ONNX, in float or int8, and measures what int8 costs and wins."""

import logging
import math
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..backbones.conversion import faithful_copy, sample_pixels
from ..backbones.exported import ExportedModel, ExportRecord, Figures, describe_export
from ..backbones.loading import ModelSource, load_pretrained
from ..backbones.onnx_graph import require_onnx, write_onnx
from ..backbones.quantization import write_int8
from ..backbones.spec import auto_class_of
from ..core.devices import announce_device
from ..core.errors import RunError, UserError, some
from ..core.files import EXPORT_FILE, EXPORT_PHOTOS_FILE, ONNX_FILE, ONNX_WEIGHTS_FILE
from ..core.options import parse_options, require_choice
from ..core.output_folder import OutputFolder
from ..core.run_record import SeenPhotos
from ..core.storage import write_record
from ..data.inputs import Images, find_images
from ..data.options import DataOptions, MaskOptions
from ..data.rows import Row
from ..metrics.review import SCORE_TITLES
from ..models import BackboneModel, LocalitySwinConfig
from ..tasks.registry import find_task
from ..tasks.task import PredictionOptions, SupervisedTask
from ..transforms.photos import Intensity
from ..transforms.processors import with_fixed_size
from .evaluate import evaluate
from .in_memory import data_location
from .migration import seen_photos

logger = logging.getLogger(__name__)

TIMED_IMAGES = 8
MAX_LOSS = 0.01  # of the score, which is a fraction
MIN_TIME_WON = 0.05


def export(
    model: ModelSource,
    output_dir: str | os.PathLike,
    *,
    quantize: str | None = None,
    data: Any = None,
    merge_tokens: float = 0.0,
    **options: Any,
) -> Path:
    """Write `model.onnx` with free batch, height and width, as `locality export` does, and return its path.

    The graph is run in onnxruntime at other sizes than it was traced at, and kept only if it gives the model's outputs.
    `export.json` beside it has the preprocessing and the class names. Weights over 1,536 MB go to `model.onnx.data`.
    The folder is then a `model` for `predict` and `evaluate`.

    Args:
        model: Anything that `convert` reads, except Swin. The input is `pixel_values`, and the output `logits`, or
            `last_hidden_state` for an encoder. A classifier with the patch head has `heatmaps` as a second output.
        output_dir: Where the files go.
        quantize: `int8` rounds the linear layers, apart from those that carry high-norm tokens.
        data: Score and time the graph on this data, before and after `quantize`. The figures are logged, and stored
            in `export.json` under `comparison`. Without it, `quantize` is tried on three sample photos. The score
            is then the cosine with the float outputs, as it is for an encoder.
        merge_tokens: Build this setting of `predict` into a segmenter's graph.
        options: The flags that say how to read `data`, such as `eval_split`, `ignore_index` or `max_eval_samples`.
    """
    if quantize is not None:
        require_choice("quantize", quantize, ("int8",))
    data_options, _ = parse_options(options, DataOptions, MaskOptions)
    if options and data is None:
        raise UserError(f"`{next(iter(options))}` says how to read `data`, which is not given.")
    require_onnx()
    output = OutputFolder(output_dir)
    output.require_free(ONNX_FILE, ONNX_WEIGHTS_FILE, EXPORT_FILE, EXPORT_PHOTOS_FILE)
    announce_device(torch.device("cpu"), "float32")
    pretrained = load_pretrained(model)
    processor = pretrained.processor
    copy = faithful_copy(pretrained)[1]
    if copy.config.model_type == LocalitySwinConfig.model_type:
        raise UserError("Swin cannot be exported with a free height and width. Use a ViT.")
    if isinstance(copy, BackboneModel):
        raise UserError("A backbone of several feature maps cannot be exported. Load it with `AutoModel`.")
    task = find_task(auto_class_of(copy), copy.config)
    task = task if isinstance(task, SupervisedTask) else None
    if merge_tokens and task is None:
        raise UserError("`merge_tokens` applies to segmenters. Leave it out for this model.")
    traced = task.merging_tokens(copy, merge_tokens) if task and merge_tokens else copy
    data = None if data is None else data_location(data)
    is_compared = quantize or data is not None
    if is_compared:  # The photos are read first, so that a wrong path shows before the slow export.
        found = find_images(data, TIMED_IMAGES, trained=Intensity.of(processor), options=data_options)
        timed_rows = list(found.for_model(processor, choose_window=False))

    seen = seen_photos(model, data)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {kind: Path(scratch, kind) for kind in ("float", quantize) if kind}
        for folder in folders.values():
            folder.mkdir()
        difference = write_onnx(traced, folders["float"] / ONNX_FILE, has_close_calls=bool(merge_tokens))
        logger.info(f"In onnxruntime, at four other sizes, its outputs are within {difference:.1g} of the model's.")
        record = describe_export(copy, processor, difference)
        record["merge_tokens"] = merge_tokens
        if task and (tiling := task.tiling(copy, processor)):
            record["tiling"] = tiling
        if quantize:
            pixel_values = sample_pixels(processor, copy.config)
            record["quantize"] = quantize
            record["float_layers"] = write_int8(copy, pixel_values, folders["float"], folders[quantize])
            logger.info(f"Layers that stay in float: {some(record['float_layers']) or 'none'}.")
        if is_compared:
            for folder in folders.values():
                _write_description(record, seen, folder)
            record["comparison"] = _compare(folders, task, timed_rows, data, options)

        graph_files = list(folders[quantize or "float"].glob(f"{ONNX_FILE}*"))
        with output.writing("the ONNX model") as stage:
            for file in graph_files:
                shutil.move(file, stage / file.name)
            _write_description(record, seen, stage)
    if len(graph_files) == 1:
        output.remove(ONNX_WEIGHTS_FILE)  # an earlier, larger export may have left one
    return output.path / ONNX_FILE


def _write_description(record: ExportRecord, seen: SeenPhotos, folder: Path) -> None:
    write_record(folder / EXPORT_FILE, record)
    seen.save(folder / EXPORT_PHOTOS_FILE)


def _compare(
    folders: Mapping[str, Path], task: SupervisedTask | None, rows: Sequence[Row], data: Any, options: dict[str, Any]
) -> dict[str, Figures]:
    """Log and return each graph's score, time and size. Warn if the second graph is worse, or is no faster."""
    models = [ExportedModel(folder) for folder in folders.values()]
    seconds = _time(models, _outputs if task is None else partial(_predict, task), rows)
    if task is None or data is None:
        title = "Cosine with the float outputs"
        scores = _cosines(models, rows)
    else:
        title = SCORE_TITLES[task.main_score]
        scores = [each[task.main_score] for each in evaluate(list(folders.values()), data, **options)["models"]]
    if math.isnan(scores[-1]) and not math.isnan(scores[0]):
        raise RunError("The int8 graph's outputs are not numbers. Nothing was kept. Leave out `quantize`.")

    figures = {}
    for (kind, folder), score, duration in zip(folders.items(), scores, seconds, strict=True):
        megabytes = sum(file.stat().st_size for file in folder.glob(f"{ONNX_FILE}*")) / 1e6
        figures[kind] = Figures(score=score, milliseconds=1000 * duration, megabytes=megabytes)
        logger.info(f"{kind}: {title} {score:.1%}, {1000 * duration:.1f} ms per image, {megabytes:.1f} MB.")
    if scores[-1] < scores[0] - MAX_LOSS:
        logger.warning(f"int8 loses {100 * (scores[0] - scores[-1]):.1f} points. Consider the float export.")
    if len(seconds) > 1 and seconds[1] > (1 - MIN_TIME_WON) * seconds[0]:
        logger.warning("int8 wins no time on this processor, and only makes the file smaller.")
    return figures


def _predict(task: SupervisedTask, model: ExportedModel, row: Row) -> object:
    return next(task.predict(model, model.image_processor, [dict(row)], PredictionOptions()))


def _outputs(model: PreTrainedModel, row: Row) -> torch.Tensor:
    """Return a vector for each token of an encoder, for each pixel of a segmenter, or one for a classifier."""
    processor = with_fixed_size(model.image_processor, model.config.image_size)
    [batch] = Images([dict(row)]).batches(lambda: processor, 1)
    outputs = model(batch.pixel_values).logits
    return (outputs.movedim(1, 3) if outputs.ndim == 4 else outputs).flatten(0, -2)


def _cosines(models: Sequence[ExportedModel], rows: Sequence[Row]) -> list[float]:
    """Return the mean cosine of each model's outputs with the first model's."""
    outputs = torch.stack([torch.cat([_outputs(model, row) for row in rows]) for model in models])
    return torch.cosine_similarity(outputs, outputs[:1], dim=-1).mean(1).tolist()


def _time(
    models: Sequence[ExportedModel], work: Callable[[ExportedModel, Row], object], rows: Sequence[Row]
) -> list[float]:
    """Return each model's median seconds per image. They take turns, so that other programs slow them alike."""
    times: list[list[float]] = [[] for _ in models]
    for row in rows:
        for model, seconds in zip(models, times, strict=True):
            started = time.perf_counter()
            work(model, row)
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds) for seconds in times]
