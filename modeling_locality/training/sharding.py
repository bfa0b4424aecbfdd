"""A plain model to evaluate, observe and save, when the one in training is sharded."""

from typing import Any

import torch


def is_sharded(model: Any) -> bool:
    return any(type(module).__name__.startswith(("FSDP", "FullySharded")) for module in model.modules())


def plain_copy(model: Any, state: dict[str, Any]) -> Any:
    inner = getattr(model, "_fsdp_wrapped_module", model)
    plain_class = next(base for base in type(inner).__mro__ if not base.__name__.startswith("FSDP"))
    with torch.random.fork_rng(devices=[]):
        copy = plain_class(inner.config)
    copy.load_state_dict(state)
    return copy.to(next(iter(state.values())).device).eval()


def whole_model(model: Any) -> Any:
    """`model` itself, or under FSDP a full copy of it. Every process must call this together.

    A sharded forward pass is a collective, so processes with different numbers of batches or tiles would hang.
    """
    if not is_sharded(model):
        return model
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return plain_copy(model, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
