"""Merges a PEFT adapter, such as LoRA, into its base model, so that it can be treated like any other model."""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file

from ..core.errors import UserError, blaming_input, some
from ..core.files import CONFIG_FILE
from ..core.storage import read_json
from .compat import optional_file
from .reading import LOAD_ERRORS, quietly


def without_adapter(model: Any) -> nn.Module:
    """Return a merged copy of a `PeftModel`, and any other model as it is."""
    return copy.deepcopy(model).merge_and_unload() if hasattr(model, "get_base_model") else model


def adapter_base(location: str) -> str | None:
    """Return the base model that an adapter's folder or repository names, or None if it holds no adapter."""
    with blaming_input(f"Cannot load the model {location!r}", OSError):
        path = find_adapter_config_file(location)
    if path is None:
        return None
    base = read_json(Path(path)).get("base_model_name_or_path")
    if not base:
        raise UserError(
            f"The adapter in {location} names no base model. Give `convert` an `output_dir` before you add an adapter, "
            "or pass the PEFT model itself."
        )
    return base


def read_adapter(location: str, base: str, model_class: Callable[[str], type[PreTrainedModel]]) -> PreTrainedModel:
    """Return the base model with the adapter merged in. `model_class` looks a class up by its name.

    An adapter stores neither the class names nor other changes to the config. A `config.json` beside it gives them.
    """
    if find_spec("peft") is None:
        raise UserError(f"{location} is a PEFT adapter, which needs `pip install peft`.")
    import peft

    with blaming_input(f"Cannot load the adapter {location!r} on {base!r}", ValueError, *LOAD_ERRORS), quietly():
        config = AutoConfig.from_pretrained(location if optional_file(location, CONFIG_FILE) else base)
        adapter = peft.PeftConfig.from_pretrained(location)
        weights = {
            name.removeprefix("base_model.model."): each
            for name, each in peft.load_peft_weights(location, "cpu").items()
        }
        for name in ("classifier.weight", "segmentation_head.predictor.weight"):
            if name in weights and len(weights[name]) != config.num_labels:
                config.num_labels = len(weights[name])
        architecture = (adapter.auto_mapping or {}).get("base_model_class") or config.architectures[0]
        model, info = model_class(architecture).from_pretrained(
            base, config=config, ignore_mismatched_sizes=True, output_loading_info=True, dtype="float32"
        )
        adapted = peft.PeftModel.from_pretrained(model, location)
    stored = {name.removeprefix("base_model.model.") for name in peft.get_peft_model_state_dict(adapted)}
    left_random = {*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])} - weights.keys()
    if left_random:
        names = some(sorted(left_random), 3)
        raise UserError(f"Neither {location} nor {base} holds {names}. Train them as the adapter's `modules_to_save`.")
    if unused := sorted(weights.keys() - stored):
        raise UserError(
            f"{base} has no place for {some(unused, 3)} of {location}. Add the config that the adapter was trained "
            f"with: `model.config.save_pretrained({location!r})`."
        )
    return adapted.merge_and_unload()
