"""Opening a model from a Hub id, a folder or an object, with its preprocessing. No remote code is ever run."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers.utils import cached_file

from ..data.sources import is_hub_id
from ..errors import UserError, as_user_error, some
from ..models import LocalityImageProcessor
from ..storage import read_json
from .from_locat import import_locat
from .preprocessing import cropping_processor, from_timm_config, from_transformers_processor

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike | nn.Module
_LOAD_ERRORS = (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError)


@dataclass
class Pretrained:
    model: Any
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


def is_ours(model: Any) -> bool:
    """By config, not by class: a model loaded as remote code has classes of its own."""
    return getattr(getattr(model, "config", None), "model_type", "").startswith("locality_")


def timm_model(model: Any) -> Any:
    """The timm model that `model` is or wraps, or None."""
    model = getattr(model, "timm_model", model)
    return model if any(base.__module__.startswith("timm.") for base in type(model).__mro__) else None


def timm_config(model: Any) -> dict[str, Any]:
    wrapped = getattr(getattr(model, "config", None), "pretrained_cfg", None)
    return dict(wrapped or getattr(timm_model(model), "pretrained_cfg", None) or {})


def load_pretrained(source: ModelSource, image_processor: Any = None) -> Pretrained:
    given = None if image_processor is None else from_transformers_processor(image_processor)
    if isinstance(source, nn.Module):
        model: Any = source
        while inner := model._modules.get("_orig_mod") or model._modules.get("module"):  # compiled, or DDP
            model = inner
        location = getattr(getattr(model, "config", None), "name_or_path", "")
        return Pretrained(model, location or type(model).__name__, given or _find_processor(model, location))
    name = os.fspath(source)
    location = str(Path(name).expanduser()) if name.startswith("~") else name
    if not Path(location).is_dir() and not is_hub_id(location):
        raise UserError(f"There is no model folder {name!r}. Give a folder with a config.json, or a Hub id.")
    with as_user_error(f"Cannot load the model {name!r}", *_LOAD_ERRORS), _quiet():
        config = read_json(Path(cached_file(location, "config.json") or Path(location, "config.json")))
        if "model_type" not in config and str(config.get("architecture")).startswith("locat"):
            model = import_locat(config, _read_tensors(location)).build()
            size = model.config.image_size
            stored = from_timm_config(config.get("pretrained_cfg", {}), (size, size) if isinstance(size, int) else size)
            return Pretrained(model, name, given or stored)
        model = _load_timm(location) if "model_type" not in config and "architecture" in config else _load(location)
    return Pretrained(model.eval(), name, given or _find_processor(model, location))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' load report. What it would say is checked and raised here."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _read_tensors(location: str) -> dict[str, torch.Tensor]:
    if path := cached_file(location, "model.safetensors", _raise_exceptions_for_missing_entries=False):
        return load_file(path)
    return torch.load(cached_file(location, "pytorch_model.bin"), map_location="cpu", weights_only=True)


def _load_timm(location: str) -> Any:
    import timm

    return timm.create_model(f"{'local-dir' if Path(location).is_dir() else 'hf-hub'}:{location}", pretrained=True)


def _load(location: str) -> Any:
    from .. import models

    config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    name = next(iter(config.architectures or ()), "")
    model_class = getattr(models, name, None) or getattr(transformers, name, transformers.AutoModel)
    model, info = model_class.from_pretrained(location, config=config, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(key for key in info["missing_keys"] if "pooler." not in key):
        raise UserError(f"{location} has no weights for {some(missing, 3)}, which would be left random.")
    if unused := sorted(key for key in info["unexpected_keys"] if "pooler." not in key and "mask_token" not in key):
        raise UserError(f"{location} has tensors that its config has no place for: {some(unused, 3)}.")
    return model


def _find_processor(model: Any, location: str) -> LocalityImageProcessor | None:
    if is_ours(model) and model.image_processor is not None:
        return model.image_processor
    if (inner := timm_model(model)) is not None:
        embedding = getattr(inner, "patch_embed", None)
        is_fixed = getattr(embedding, "strict_img_size", False)
        return from_timm_config(timm_config(model), getattr(embedding, "img_size", None) if is_fixed else None)
    if not location:
        return None
    try:
        with _quiet():
            processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if Path(location, "preprocessor_config.json").exists():
            raise UserError(f"Cannot load the image processor of {location}: {error}") from error
        return None
    return from_transformers_processor(processor)
