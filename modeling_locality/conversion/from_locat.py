"""The LocAt authors' checkpoints: timm's Hub format, under architecture names that timm does not know."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import UserError
from .from_timm import import_timm_tensors
from .imported import Imported

_NUM_HEADS = {"tiny": 3, "small": 6, "base": 12}


def import_locat(config: Mapping[str, Any], state: Mapping[str, Tensor]) -> Imported:
    """`model_args`, where present, overrides the named architecture's sizes."""
    match = re.fullmatch(r"locatvit_(tiny|small|base)", config["architecture"])
    if match is None:
        raise UserError(f"Cannot convert the architecture {config['architecture']!r}.")
    arguments = config.get("model_args") or {}
    fields = {
        "num_attention_heads": arguments.get("num_heads", _NUM_HEADS[match[1]]),
        "image_size": arguments.get("img_size", 224),
        "pooling": "prr",
    }
    return import_timm_tensors(state, fields, {**config.get("pretrained_cfg", {}), **config})
