"""Giving a model or a data set that is in memory a folder, so that a recipe can name it and a run can resume."""

import hashlib

from torch import nn

from ..backbones.conversion import convert_checkpoint
from ..core.locations import cached_folder
from ..core.storage import Json


def model_location(model: object) -> object:
    """Return a name as it is. Save a model under a digest of its contents, and return that folder."""
    if not isinstance(model, nn.Module):
        return model
    converted = convert_checkpoint(model, {}).model
    digest = hashlib.sha256((converted.config.to_json_string() + converted.image_processor.to_json_string()).encode())
    for tensor in converted.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return str(cached_folder("models", digest.hexdigest(), converted.save_pretrained))


def data_location(data: object) -> object:
    """Return a name as it is. Save a `Dataset` or a `DatasetDict`, and return that folder."""
    if not hasattr(data, "save_to_disk"):
        return data
    from datasets.fingerprint import Hasher

    return str(cached_folder("datasets", Hasher.hash(data), data.save_to_disk))


def with_locations(keys: Json) -> Json:
    """Return recipe keys whose `model` and `data` are names."""
    locators = {"model": model_location, "data": data_location}
    return keys | {name: locate(keys[name]) for name, locate in locators.items() if name in keys}
