"""Describes an ONNX export in `export.json`, and opens it again as a model for `predict` and `evaluate`."""

import dataclasses
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.errors import UserError, blaming_input
from ..core.files import CONFIG_FILE, EXPORT_FILE, ONNX_FILE
from ..core.locations import is_local_path
from ..core.output_folder import file_digest
from ..core.storage import read_record
from ..models import HeatmapOutput, LocalityImageProcessor, LocalityViTConfig
from ..transforms.photos import Intensity
from ..transforms.processors import mean_and_std
from .spec import auto_class_of, label_names


class Preprocessing(TypedDict):
    """The steps from a photo to `pixel_values`, in order. A step that is None is skipped."""

    intensity: dict[str, object]
    resize: dict[str, int] | None
    resample: str
    center_crop: dict[str, int] | None
    mean: list[float]
    std: list[float]


class Tiling(TypedDict):
    """A resized photo of over `max_pixels` is cut into tiles of `size`, which overlap by at least this share."""

    max_pixels: int
    size: list[int]
    overlap: float


class Figures(TypedDict):
    score: float
    milliseconds: float  # per image
    megabytes: float


class ExportRecord(TypedDict):
    """The contents of `export.json`. Exports of format 2 end after `largest_difference`."""

    input: str
    output: str
    class_names: list[str] | None
    preprocessing: Preprocessing
    largest_difference: float  # between the float graph's outputs in onnxruntime and the model's
    tiling: NotRequired[Tiling]
    merge_tokens: NotRequired[float]
    quantize: NotRequired[str]
    float_layers: NotRequired[list[str]]  # the layers that `quantize` left in float
    comparison: NotRequired[dict[str, Figures]]  # of the float graph, and of the quantised one
    auto_class: str
    config: dict[str, Any]
    image_processor: dict[str, Any]


def output_name(model: PreTrainedModel) -> str:
    return "last_hidden_state" if model.base_model is model else "logits"


def output_names(model: PreTrainedModel) -> list[str]:
    has_maps = getattr(model, "patch_head", None) is not None
    return [output_name(model), "heatmaps"] if has_maps else [output_name(model)]


def describe_export(model: PreTrainedModel, processor: LocalityImageProcessor, difference: float) -> ExportRecord:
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
        auto_class=auto_class_of(model),
        config=json.loads(model.config.to_json_string()),
        image_processor=json.loads(processor.to_json_string()),
    )


def find_export(source: object) -> Path | None:
    """Return the folder, if `source` is an export's folder or graph. A folder that has a checkpoint too means that."""
    if not isinstance(source, str | os.PathLike) or not is_local_path(os.fspath(source)):
        return None
    path = Path(source).expanduser()
    if path.suffix == ".onnx" and path.is_file():
        if path.name != ONNX_FILE or not (path.parent / EXPORT_FILE).exists():
            raise UserError(f"{path} is not a {ONNX_FILE} beside its {EXPORT_FILE}, as `locality export` writes them.")
        return path.parent
    return path if (path / EXPORT_FILE).exists() and not (path / CONFIG_FILE).exists() else None


def open_session(graph: Path) -> Any:
    """Open a graph in onnxruntime, with as many threads as torch has."""
    if find_spec("onnxruntime") is None:
        raise UserError("An export runs in onnxruntime. Install it with `pip install onnxruntime`.")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between two runs
    with blaming_input(f"Cannot load {graph}", Exception):  # onnxruntime's errors have no other common base
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class ExportedModel(PreTrainedModel):
    """An export in onnxruntime, which the tasks call as they call the model that it was made from."""

    def __init__(self, folder: Path) -> None:
        record: ExportRecord = read_record(folder / EXPORT_FILE)
        if "config" not in record:
            raise UserError(f"{folder} was exported by an earlier release, which left out its config. Export it again.")
        super().__init__(LocalityViTConfig.from_dict(record["config"]))
        self.auto_class = record["auto_class"]
        self.image_processor = LocalityImageProcessor.from_dict(record["image_processor"])
        self.stride = self.config.patch_size
        self.placeholder = nn.Parameter(torch.empty(0))  # Callers read the device and the dtype from a parameter.
        self.folder = folder
        self.session = open_session(folder / ONNX_FILE)

    def graph_digests(self) -> list[str]:
        return [file_digest(path) for path in sorted(self.folder.glob(f"{ONNX_FILE}*"))]

    def forward(self, pixel_values: Tensor) -> HeatmapOutput:
        # int8 scales a layer's input by its range in the batch, which would let one image change another's result.
        images = pixel_values.contiguous().split(1)
        results = [self.session.run(None, {"pixel_values": image.numpy()}) for image in images]
        logits, *maps = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*results, strict=True))
        return HeatmapOutput(logits=logits, heatmaps=maps[0] if maps else None)
