"""Training on several processes or GPUs: agreeing on values, gathering a sharded model, and `DataParallel`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import extract_model_from_parallel, parse_flag_from_env
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments


def steps_between_checks(device: torch.device) -> int:
    """Return how often to read a value from the device. Each read makes the host wait, and a GPU then idles."""
    return 1 if device.type == "cpu" else 10


def max_over_processes(args: TrainingArguments, value: int) -> int:
    """Return the largest `value` of any process, so that all take the same branch. All must call this together."""
    if args.world_size == 1:
        return value
    largest = torch.tensor(int(value), device=args.device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return int(largest)


def will_shard(args: TrainingArguments) -> bool:
    """Say whether the arguments or the launcher ask for FSDP or DeepSpeed."""
    by_launcher = parse_flag_from_env("ACCELERATE_USE_FSDP") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    return bool(args.fsdp or args.deepspeed or by_launcher)


def is_sharded(model: nn.Module) -> bool:
    return any(type(module).__name__.startswith(("FSDP", "FullySharded")) for module in model.modules())


def local_shard(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor. An ordinary tensor is returned whole."""
    if hasattr(tensor, "to_local"):
        return tensor.detach().to_local()  # type: ignore[attr-defined]
    return tensor


def whole_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return `model` itself, or a full copy of it under FSDP. Every process must call this together.

    A sharded forward pass waits for all processes, so it would hang when they score different numbers of images.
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


class AutocastDataParallel(nn.DataParallel):
    """Runs each replica under `autocast`.

    The Trainer leaves a `DataParallel` model in float32. Autocast around the whole call is not enough: the replicas'
    threads inherit that it is on but not its dtype, and would compute in float16.
    """

    def __init__(self, module: nn.Module, autocast: Callable[[], AbstractContextManager]) -> None:
        super().__init__(module)
        self.autocast = autocast

    def _under_autocast(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return function(*args, **kwargs)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._under_autocast(super().forward, *inputs, **kwargs)

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        wrapped: list[Any] = [partial(self._under_autocast, replica) for replica in replicas]
        return super().parallel_apply(wrapped, inputs, kwargs)
