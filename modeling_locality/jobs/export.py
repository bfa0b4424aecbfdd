"""Exports a model to ONNX, with a description of its preprocessing."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import TypedDict

import torch
from PIL import Image
from transformers import PreTrainedModel

from ..backbones.conversion import faithful_copy
from ..backbones.loading import ModelSource, load_pretrained
from ..backbones.onnx_graph import output_name, require_onnx, write_onnx
from ..backbones.spec import label_names
from ..core.devices import announce_device
from ..core.errors import UserError
from ..core.files import EXPORT_FILE, ONNX_FILE, ONNX_WEIGHTS_FILE
from ..core.output_folder import OutputFolder
from ..core.storage import write_record
from ..data.decoding.photos import Intensity
from ..models import BackboneModel, LocalityImageProcessor, LocalitySwinConfig
from ..transforms.processors import mean_and_std

logger = logging.getLogger(__name__)


class Preprocessing(TypedDict):
    """The steps from a photo to `pixel_values`, in order. A step that is None is skipped."""

    intensity: dict[str, object]
    resize: dict[str, int] | None
    resample: str
    center_crop: dict[str, int] | None
    mean: list[float]
    std: list[float]


class ExportRecord(TypedDict):
    """The contents of `export.json`. `largest_difference` is between onnxruntime's outputs and the model's."""

    input: str
    output: str
    class_names: list[str] | None
    preprocessing: Preprocessing
    largest_difference: float


def export(model: ModelSource, output_dir: str | os.PathLike) -> Path:
    """Write `model.onnx` with free batch, height and width, as `locality export` does, and return its path.

    The graph is run in onnxruntime at other sizes than it was traced at, and kept only if it gives the model's outputs.
    `export.json` beside it has the preprocessing and the class names. Weights over 1,536 MB go to `model.onnx.data`.

    Args:
        model: Anything that `convert` reads, except Swin. The input is `pixel_values`, and the output `logits`, or
            `last_hidden_state` for an encoder.
        output_dir: Where the files go.
    """
    require_onnx()
    output = OutputFolder(output_dir)
    output.require_free(ONNX_FILE, ONNX_WEIGHTS_FILE, EXPORT_FILE)
    announce_device(torch.device("cpu"), "float32")
    pretrained = load_pretrained(model)
    copy = faithful_copy(pretrained)[1]
    if copy.config.model_type == LocalitySwinConfig.model_type:
        raise UserError("Swin cannot be exported with a free height and width. Use a ViT.")
    if isinstance(copy, BackboneModel):
        raise UserError("A backbone of several feature maps cannot be exported. Load it with `AutoModel`.")
    with output.writing("the ONNX model") as stage:
        difference = write_onnx(copy, stage / ONNX_FILE)
        write_record(stage / EXPORT_FILE, _describe(copy, pretrained.processor, difference))
        is_split = (stage / ONNX_WEIGHTS_FILE).exists()
    if not is_split:
        output.remove(ONNX_WEIGHTS_FILE)  # an earlier, larger export may have left one
    logger.info(f"In onnxruntime, at four other sizes, its outputs are within {difference:.1g} of the model's.")
    return output.path / ONNX_FILE


def _describe(model: PreTrainedModel, processor: LocalityImageProcessor, difference: float) -> ExportRecord:
    mean, std = mean_and_std(processor)
    return ExportRecord(
        input="pixel_values",
        output=output_name(model),
        class_names=None if model.base_model is model else label_names(model.config),
        preprocessing=Preprocessing(
            intensity=dataclasses.asdict(Intensity.of(processor)),
            resize=dict(processor.size) if processor.do_resize else None,
            resample=Image.Resampling(processor.resample).name.lower(),
            center_crop=dict(processor.crop_size) if processor.do_center_crop else None,
            mean=mean.flatten().expand(model.config.num_channels).tolist(),
            std=std.flatten().expand(model.config.num_channels).tolist(),
        ),
        largest_difference=difference,
    )
