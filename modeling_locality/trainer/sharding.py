"""A plain model to evaluate, observe and save, when the one in training is sharded."""

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel


def is_sharded(model: nn.Module) -> bool:
    return any(type(module).__name__.startswith(("FSDP", "FullySharded")) for module in model.modules())


def local_part(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor, which is all of an ordinary one."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]


def whole_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return `model` itself, or under FSDP a full copy of it. Every process must call this together.

    A sharded forward pass is a collective, so processes with different numbers of batches or tiles would hang.
    """
    if not is_sharded(model):
        return model
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    plain_class = next(base for base in type(inner).__mro__ if not base.__name__.startswith("FSDP"))
    with torch.random.fork_rng(devices=[]):
        copy = plain_class(inner.config)
    copy.load_state_dict(state)
    return copy.to(next(model.parameters()).device).eval()
