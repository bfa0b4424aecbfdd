"""Saves a model or a data set that is in memory to the cache, so that a recipe can name it and its run can resume."""

import hashlib
from collections.abc import Mapping

from torch import nn

from ..backbones.conversion import convert_checkpoint
from ..core.locations import cached_folder


def _save_model(model: nn.Module) -> str:
    """Save a model under a digest of its contents, and return that folder."""
    converted = convert_checkpoint(model, {}).model
    digest = hashlib.sha256((converted.config.to_json_string() + converted.image_processor.to_json_string()).encode())
    for tensor in converted.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return str(cached_folder("models", digest.hexdigest(), converted.save_pretrained))


def data_location(data: object) -> object:
    """Save a `Dataset` or a `DatasetDict`, and return its folder. Anything else is returned unchanged."""
    if not hasattr(data, "save_to_disk"):
        return data
    from datasets.fingerprint import Hasher

    return str(cached_folder("datasets", Hasher.hash(data), data.save_to_disk))


def with_locations(keys: Mapping[str, object]) -> dict[str, object]:
    """Return the recipe keys, with a model or data set that is in memory replaced by the folder it was saved to."""
    located = dict(keys)
    if isinstance(model := keys.get("model"), nn.Module):
        located["model"] = _save_model(model)
    for name in keys.keys() & {"data", "unlabeled_data"}:
        located[name] = data_location(keys[name])
    return located
