"""Loads a model or an image processor with transformers. Missing tensors are errors, and remote code never runs."""

import pickle
import types
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedModel

from ..core.errors import UserError, blaming_input, some
from ..models import LocalityImageProcessor
from ..transforms.processors import from_transformers_processor, read_processor

LOAD_ERRORS = (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError, StrictDataclassError)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' loading report, because `read_model` raises an error for anything serious in it."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def read_model(location: str, classes: types.ModuleType = transformers) -> PreTrainedModel:
    """Load the model with the class that its config names, which is looked up in the module `classes`."""
    # transformers refuses an unknown model type, and one that needs remote code, with a ValueError.
    with blaming_input(f"Cannot load the model {location!r}", ValueError, *LOAD_ERRORS), quietly():
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
        architecture = config.architectures[0] if config.architectures else ""
        model_class = getattr(classes, architecture, transformers.AutoModel)
        model, info = model_class.from_pretrained(
            location, config=config, dtype=torch.float32, output_loading_info=True
        )
    missing = sorted(key for key in info["missing_keys"] if "pooler." not in key)
    if missing:
        raise UserError(f"{location} has no weights for {some(missing, 3)}, which would be left random.")
    unused = sorted(key for key in info["unexpected_keys"] if "pooler." not in key and "mask_token" not in key)
    if unused:
        raise UserError(f"{location} has tensors that its config has no place for: {some(unused, 3)}.")
    return model


def stored_processor(location: str) -> LocalityImageProcessor | None:
    """Return the image processor that is saved with a model, as one of ours, or None if there is none."""
    with quietly():
        processor = read_processor(location)
    return None if processor is None else from_transformers_processor(processor)
