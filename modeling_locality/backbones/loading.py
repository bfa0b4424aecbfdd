"""Opening a model from a Hub id, a folder or an object, with its preprocessing."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers import BaseImageProcessor, PreTrainedModel
from transformers.utils import cached_file

from ..core.devices import announce_device, choose_device
from ..core.errors import UserError, blaming_input
from ..core.files import CONFIG_FILE, PROCESSOR_FILE
from ..core.locations import is_hub_id, is_local_path
from ..core.storage import read_json
from ..core.validation import checked_size
from ..data.decoding.photos import Intensity
from ..models import LocalityImageProcessor
from ..transforms.processors import at_size, cropping_processor, from_transformers_processor, with_fixed_size
from .backbone import Backbone
from .family import Family
from .reading import read_model, stored_processor
from .registry import FAMILIES, find_family, require_family

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike | nn.Module


@dataclass
class Pretrained:
    model: PreTrainedModel
    name: str
    stored_processor: LocalityImageProcessor | None

    @property
    def processor(self) -> LocalityImageProcessor:
        if self.stored_processor is None:
            config = getattr(self.model, "config", None)
            size = getattr(getattr(config, "vision_config", config), "image_size", 224)
            logger.warning(f"{self.name} has no image processor; using its image size with ImageNet's mean and std.")
            self.stored_processor = cropping_processor(size)
        return self.stored_processor

    def batch_processor(self, image_size: int | Sequence[int] | None = None) -> Callable[[], LocalityImageProcessor]:
        """Return a getter of the processor that gives every image one size. Ready `pixel_values` never need it."""

        @cache
        def processor() -> LocalityImageProcessor:
            if image_size is not None:
                return at_size(self.processor, checked_size("image_size", image_size))
            config = getattr(self.model, "config", None)
            return with_fixed_size(self.processor, getattr(config, "image_size", 224))

        return processor


def is_list_of_models(model: object) -> bool:
    return isinstance(model, list | tuple)


def as_sources(model: ModelSource | Sequence[ModelSource]) -> list[ModelSource]:
    sources = list(model) if isinstance(model, list | tuple) else [model]
    if not sources:
        raise UserError("The list of models is empty.")
    return sources  # type: ignore[return-value]


def source_name(source: ModelSource) -> str:
    """Name a model as it was given: for an object, where it was loaded from, or else its class."""
    if not isinstance(source, nn.Module):
        return str(source)
    model = _unwrapped(source)
    return getattr(getattr(model, "config", None), "name_or_path", "") or type(model).__name__


def stored_intensity(source: ModelSource, image_processor: BaseImageProcessor | None = None) -> Intensity:
    """Return how a model reads sensor images, without loading its weights."""
    processor = image_processor or getattr(source, "image_processor", None)
    location = Path(source_name(source)).expanduser()
    if processor is None and is_local_path(str(location / PROCESSOR_FILE)):
        processor = stored_processor(str(location))
    return Intensity.of(processor)


def has_readout(source: ModelSource) -> bool:
    """Return whether a model has a readout, without loading its weights."""
    if isinstance(source, nn.Module):
        config = getattr(_unwrapped(source), "config", None)
        return getattr(config, "has_readout", False)
    stored = _read_config(_location(source))
    return bool(stored.get("readout_blocks") or stored.get("readout_smoothing"))


def announce(source: ModelSource, device: str | None = None, bf16: bool = False) -> None:
    """Say where `source` will run. An object stays on its device unless one is named."""
    parameter = next(source.parameters(), None) if isinstance(source, nn.Module) else None
    stays = parameter is not None and device is None
    place = parameter.device if parameter is not None and stays else choose_device(device)
    dtype = torch.bfloat16 if bf16 else torch.float32 if parameter is None else parameter.dtype
    announce_device(place, str(dtype).removeprefix("torch."))


def load_pretrained(source: ModelSource, image_processor: BaseImageProcessor | None = None) -> Pretrained:
    """Open a model. `image_processor` replaces the preprocessing that is stored with it."""
    if isinstance(source, nn.Module):
        model = _unwrapped(source)
        location = getattr(getattr(model, "config", None), "name_or_path", "")
        name, family = source_name(source), find_family(model)
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        location = str(Path(name).expanduser()) if name.startswith("~") else name
        model, family = _load(location)
    else:
        raise UserError(f"A model must be a Hub id, a folder or a torch module; got {type(source).__name__}.")
    if image_processor is not None:
        return Pretrained(model, name, from_transformers_processor(image_processor))
    return Pretrained(model, name, family.image_processor(model, location) if family else None)


def open_backbone(
    source: ModelSource, image_processor: BaseImageProcessor | None = None, device: str | None = None
) -> tuple[Pretrained, Backbone]:
    """Open a model to observe it. One that is given as an object stays on its device."""
    pretrained = load_pretrained(source, image_processor)
    backbone = require_family(pretrained.model, "observe").backbone(pretrained.model)
    if not isinstance(source, nn.Module):
        backbone.encoder.to(choose_device(device))
    return pretrained, backbone


def _unwrapped(model: nn.Module) -> nn.Module:
    # accelerate removes compiling outside DDP. Reading `module` first covers the other order, and averaged models.
    return extract_model_from_parallel(getattr(model, "module", model), keep_torch_compile=False)


def _location(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"A model must be a Hub id, a folder or a torch module; got {type(source).__name__}.")
    return os.path.expanduser(source)


def _read_config(location: str) -> dict[str, Any]:
    if not Path(location).is_dir() and not is_hub_id(location):
        raise UserError(f"There is no model folder {location!r}. Give a folder with a {CONFIG_FILE}, or a Hub id.")
    with blaming_input(f"Cannot load the model {location!r}", OSError):
        config = read_json(Path(cached_file(location, CONFIG_FILE) or Path(location, CONFIG_FILE)))
    if not isinstance(config, dict):
        raise UserError(f"The {CONFIG_FILE} of {location} is not a model's config.")
    return config


def _load(location: str) -> tuple[nn.Module, Family | None]:
    config = _read_config(location)
    for family in FAMILIES:
        model = family.load(location, config)
        if model is not None:
            return model.eval(), family
    model = read_model(location)
    return model.eval(), find_family(model)
