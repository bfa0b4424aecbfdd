"""Chooses the device and the precision that a model runs in, and sets up the CPU for training."""

import ctypes
import logging
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from .compat import cpu_computes_bfloat16
from .errors import RunError, blaming_input

logger = logging.getLogger(__name__)

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, or else the accelerator if there is one that works."""
    if name is None:
        return _best_device()[0]
    with blaming_input(f"Cannot use the device {name!r}", RuntimeError, AssertionError):
        return torch.empty(0, device=name).device


def _has_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and (shutil.which("nvidia-smi") is not None or Path("/dev/nvidia0").exists())


def _best_device() -> tuple[torch.device, str | None]:
    """Return the best device that works. If a GPU is there but unusable, also return the reason."""
    cpu = torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        # Under a launcher each process tests its own GPU, so that it allocates no memory on another process's GPU.
        index = int(os.environ.get("LOCAL_RANK", 0)) % max(torch.accelerator.device_count(), 1)
        try:
            torch.ones(1, device=torch.device(accelerator.type, index)).add(1).item()
        except RuntimeError as error:
            if "LOCAL_RANK" in os.environ:  # falling back to the CPU would leave the other processes waiting
                raise RunError(f"GPU {index} cannot run torch: {error}") from error
            return cpu, str(error).partition("\n")[0]
        return accelerator, None
    if not _has_nvidia_gpu():
        return cpu, None
    if torch.version.cuda is None:
        return cpu, f"torch {torch.__version__} was built without CUDA. Install a CUDA build from pytorch.org"
    return cpu, f"CUDA {torch.version.cuda} did not start. Check with `nvidia-smi` that the driver supports it"


def announce_device(device: torch.device, precision: str, count: int = 1) -> None:
    """Log where a job runs. Warn if it runs on the CPU because torch cannot use the machine's GPU."""
    name = device.type
    if device.type == "cuda":
        name = f"{device} ({torch.cuda.get_device_name(device)})"
    elif device.type == "cpu":
        threads = torch.get_num_threads()
        name = "the CPU (1 thread)" if threads == 1 else f"the CPU ({threads} threads)"
    if count > 1:
        name += f" and {count - 1} more"
    logger.info(f"Running on {name} in {precision}.")
    obstacle = _best_device()[1] if device.type == "cpu" else None
    if obstacle:
        logger.warning(f"This machine has a GPU that cannot be used: {obstacle}.")


def usable_cores() -> int:
    """Count the cores that this process may use, which a job scheduler or a container can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, which speeds up training on the CPU.

    By default each large tensor goes back to the kernel when it is freed, and the next step page-faults it in again.
    The setting affects the whole process, so only the command line and a study's worker processes call this.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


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
    """Put a model in evaluation mode and turn gradients off. Afterwards, restore each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
