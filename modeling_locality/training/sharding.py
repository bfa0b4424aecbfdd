"""A plain model to evaluate and observe, when the one in training is sharded."""

from typing import Any

import torch


def whole_model(model: Any) -> Any:
    """`model` itself, or under FSDP a full copy of it. Every process must call this together.

    A sharded forward pass is a collective, so processes with different numbers of batches or tiles would hang.
    """
    if not any(
        "FSDP" in type(module).__name__ or "FullySharded" in type(module).__name__ for module in model.modules()
    ):
        return model
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    state: dict[str, Any] = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    inner = getattr(model, "_fsdp_wrapped_module", model)
    plain_class = next(base for base in type(inner).__mro__ if not base.__name__.startswith("FSDP"))
    with torch.random.fork_rng(devices=[]):
        copy = plain_class(inner.config)
    copy.load_state_dict(state)
    return copy.to(next(iter(state.values())).device).eval()
