"""Where and in what precision a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .compat import cpu_computes_bfloat16
from .errors import blaming_input


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else the accelerator if there is one."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with blaming_input(f"Cannot use the device {name!r}", RuntimeError, AssertionError):
        return torch.empty(0, device=name).device


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_computes_bfloat16()


def precision(model: nn.Module, bf16: bool) -> torch.autocast:
    return torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=bf16)


def to_model(pixel_values: Tensor, model: nn.Module) -> Tensor:
    parameter = next(model.parameters())
    return pixel_values.to(parameter.device, parameter.dtype)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode and no gradients. Afterwards each module is back in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
