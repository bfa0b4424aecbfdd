"""Loads a model and its preprocessing from a Hub id, a folder or an object."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from .. import models
from ..core.devices import announce_device, choose_device
from ..core.errors import UserError, blaming_input
from ..core.files import CONFIG_FILE, PROCESSOR_FILE
from ..core.locations import is_hub_id, is_local_path
from ..core.options import checked_size
from ..core.storage import read_json
from ..models import LocalityImageProcessor, as_pair
from ..transforms.photos import Intensity
from ..transforms.processors import (
    at_size,
    cropping_processor,
    from_transformers_processor,
    output_size,
    with_fixed_size,
)
from .adapters import adapter_base, read_adapter
from .backbone import Backbone
from .exported import ExportedModel, find_export
from .reading import read_model, stored_processor
from .registry import FAMILIES, find_family
from .tracing import NO_HINTS, LayoutHints, trace_backbone

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike | nn.Module


@dataclass
class Pretrained:
    """A loaded model, its name for messages, and the image processor that came with it."""

    model: PreTrainedModel
    name: str
    stored_processor: LocalityImageProcessor | None

    @property
    def config(self) -> PreTrainedConfig | None:
        return getattr(self.model, "config", None)  # timm's models have none.

    @property
    def image_size(self) -> int | Sequence[int]:
        vision_config = getattr(self.config, "vision_config", self.config)
        return getattr(vision_config, "image_size", 224)

    @property
    def processor(self) -> LocalityImageProcessor:
        """The stored processor, or else a default one, about which the user is warned once."""
        if self.stored_processor is None:
            logger.warning(f"{self.name} has no image processor; using its image size with ImageNet's mean and std.")
            self.stored_processor = cropping_processor(self.image_size)
        return self.stored_processor

    def batch_processor(self, image_size: int | Sequence[int] | None = None) -> Callable[[], LocalityImageProcessor]:
        """Return a getter of a processor that gives all images one size. It is lazy, as `pixel_values` need none."""

        @cache
        def processor() -> LocalityImageProcessor:
            if image_size is not None:
                return at_size(self.processor, checked_size("image_size", image_size))
            return with_fixed_size(self.processor, self.image_size)

        return processor

    def backbone(self, shape: Sequence[int] | None = None, hints: LayoutHints = NO_HINTS) -> Backbone:
        """Describe the encoder for hooks. An unknown one is run on `pixel_values` of this (channels, height, width)."""
        family = find_family(self.model)
        described = family.backbone(self.model) if hints == NO_HINTS else None
        if described is not None:
            return described
        encoder = family.encoder(self.model)
        shape = shape or (3, *as_pair(output_size(self.batch_processor()()) or self.image_size))
        return trace_backbone(encoder, partial(family.run, encoder), shape, hints)


def as_sources(model: ModelSource | Sequence[ModelSource]) -> list[ModelSource]:
    sources = list(model) if isinstance(model, list | tuple) else [model]
    if not sources:
        raise UserError("The list of models is empty.")
    return sources  # type: ignore[return-value]


def source_name(source: ModelSource) -> str:
    """Return a model's Hub id or folder. An object that was never loaded from one is named by its class."""
    if isinstance(source, nn.Module):
        return _location(source) or type(_unwrapped(source)).__name__
    return str(source)


def stored_intensity(source: ModelSource, image_processor: BaseImageProcessor | None = None) -> Intensity:
    """Return how a model scales sensor images, without loading its weights."""
    processor = image_processor or getattr(source, "image_processor", None)
    location = Path(source_name(source)).expanduser()
    if processor is None and is_local_path(str(location / PROCESSOR_FILE)):
        processor = stored_processor(str(location))
    return Intensity.of(processor)


def has_readout(source: ModelSource) -> bool:
    """Return whether a model has a readout, without loading its weights."""
    if isinstance(source, nn.Module):
        return getattr(getattr(_unwrapped(source), "config", None), "has_readout", False)
    location = _location(source)
    config = _read_config((Path(location).is_dir() and adapter_base(location)) or location)
    return bool(config.get("readout_blocks") or config.get("readout_smoothing"))


def announce(source: ModelSource, device: str | None = None, bf16: bool = False) -> None:
    """Log where, and in what precision, `source` will run. An object stays on its device unless one is named."""
    if isinstance(source, ExportedModel) or find_export(source):
        announce_device(torch.device("cpu"), "onnxruntime")
        return
    parameter = next(source.parameters(), None) if isinstance(source, nn.Module) else None
    place = choose_device(device) if parameter is None or device else parameter.device
    dtype = getattr(parameter, "dtype", torch.float32)
    announce_device(place, "bfloat16" if bf16 else str(dtype).removeprefix("torch."))


def load_pretrained(source: ModelSource, image_processor: BaseImageProcessor | None = None) -> Pretrained:
    """Load a model. `image_processor` replaces the preprocessing that is stored with it."""
    location = _location(source)
    model = _unwrapped(source) if isinstance(source, nn.Module) else _load(location).eval()
    if image_processor is not None:
        processor: LocalityImageProcessor | None = from_transformers_processor(image_processor)
    elif not isinstance(source, nn.Module) and adapter_base(location):
        processor = stored_processor(location) or find_family(model).image_processor(model, _location(model))
    else:
        processor = find_family(model).image_processor(model, location)
    return Pretrained(model, source_name(source), processor)


def open_backbone(
    source: ModelSource, image_processor: BaseImageProcessor | None = None, device: str | None = None
) -> tuple[Pretrained, Backbone]:
    """Load a model, and describe its encoder for hooks. A model that is given as an object stays on its device."""
    pretrained = load_pretrained(source, image_processor)
    backbone = pretrained.backbone()
    if not isinstance(source, nn.Module):
        backbone.encoder.to(choose_device(device))
    return pretrained, backbone


def _unwrapped(model: nn.Module) -> nn.Module:
    # accelerate unwraps torch.compile(DDP(model)). Reading `module` first covers the other order, and averaged models.
    return extract_model_from_parallel(getattr(model, "module", model), keep_torch_compile=False)


def _location(source: object) -> str:
    """Return the Hub id or folder that holds a model's files. It is empty for a model that was made in memory."""
    if isinstance(source, nn.Module):
        return getattr(getattr(_unwrapped(source), "config", None), "name_or_path", "")
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"A model must be a Hub id, a folder or a torch module; got {type(source).__name__}.")
    name = os.fspath(source)
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _read_config(location: str) -> dict[str, Any]:
    if find_export(location):
        raise UserError(f"{location} is an ONNX export, which can only predict and be scored. Give its checkpoint.")
    if not Path(location).is_dir() and not is_hub_id(location):
        raise UserError(f"There is no model folder {location!r}. Give a folder with a {CONFIG_FILE}, or a Hub id.")
    with blaming_input(f"Cannot load the model {location!r}", OSError):
        config = read_json(Path(cached_file(location, CONFIG_FILE) or Path(location, CONFIG_FILE)))
    if not isinstance(config, dict):
        raise UserError(f"The {CONFIG_FILE} of {location} is not a model's config.")
    return config


def _load(location: str) -> nn.Module:
    if (Path(location).is_dir() or is_hub_id(location)) and (base := adapter_base(location)):
        return read_adapter(location, base, lambda name: getattr(models, name, None) or getattr(transformers, name))
    config = _read_config(location)
    for family in FAMILIES:
        model = family.load(location, config)
        if model is not None:
            return model
    return read_model(location)
