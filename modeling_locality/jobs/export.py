"""`export`."""

import dataclasses
import logging
import os
from pathlib import Path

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
from ..core.storage import Json, write_record
from ..data.decoding.photos import Intensity
from ..models.configuration_locality_swin import LocalitySwinConfig
from ..models.image_processing_locality import LocalityImageProcessor
from ..models.modeling_base import BackboneModel
from ..transforms.normalization import mean_and_std

logger = logging.getLogger(__name__)


def export(model: ModelSource, output_dir: str | os.PathLike) -> Path:
    """Write `model.onnx` with free batch, height and width, as `locality export` does, and return its path.

    The graph is run in onnxruntime at other sizes than it was traced at, and kept only if it gives the model's outputs.
    `export.json` beside it has the preprocessing and the class names.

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
    _require_exportable(copy)
    with output.writing("the ONNX model") as stage:
        difference = write_onnx(copy, stage / ONNX_FILE)
        write_record(stage / EXPORT_FILE, _description(copy, pretrained.processor) | {"largest_difference": difference})
    logger.info(f"In onnxruntime, at four other sizes, its outputs are within {difference:.1g} of the model's.")
    return output.path / ONNX_FILE


def _require_exportable(model: PreTrainedModel) -> None:
    if model.config.model_type == LocalitySwinConfig.model_type:
        raise UserError("Swin cannot be exported with a free height and width. Use a ViT.")
    if isinstance(model, BackboneModel):
        raise UserError("A backbone of several feature maps cannot be exported. Load it with `AutoModel`.")


def _description(model: PreTrainedModel, processor: LocalityImageProcessor) -> Json:
    mean, std = (values.flatten().expand(model.config.num_channels).tolist() for values in mean_and_std(processor))
    return {
        "input": "pixel_values",
        "output": output_name(model),
        "class_names": None if model.base_model is model else label_names(model.config),
        "preprocessing": {
            "intensity": dataclasses.asdict(Intensity.of(processor)),
            "resize": dict(processor.size) if processor.do_resize else None,
            "resample": Image.Resampling(processor.resample).name.lower(),
            "center_crop": dict(processor.crop_size) if processor.do_center_crop else None,
            "mean": mean,
            "std": std,
        },
    }
