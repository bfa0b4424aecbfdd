"""Measures time and peak memory for the benchmarks, and names the hardware."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from modeling_locality.core.devices import choose_device

DEVICE = choose_device()
Times = dict[str, list[float]]


def print_hardware() -> None:
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = cpu[1] if cpu else platform.processor()
    if DEVICE.type == "cuda":
        name = torch.cuda.get_device_name()
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")


def clock() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def interleave(work: Mapping[str, Callable[[], object]], rounds: int) -> Times:
    """Return each job's seconds in each round, after one round to warm up. The order reverses every round."""
    times: Times = {name: [] for name in work}
    for index in range(rounds + 1):
        for name in list(work)[:: 1 if index % 2 else -1]:
            start = clock()
            work[name]()
            times[name].append(clock() - start)
    return {name: seconds[1:] for name, seconds in times.items()}


def ratio(times: Times, top: str, bottom: str) -> str:
    """Format the median and the quartiles of the rounds' ratios."""
    low, median, high = statistics.quantiles((a / b for a, b in zip(times[top], times[bottom], strict=True)), n=4)
    return f"{median:.2f}x ({low:.2f}-{high:.2f})"


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def peak_bytes(work: Callable[[], object], device: torch.device = DEVICE) -> int:
    """Return how far `work` raises memory at its peak. On the CPU this is resident memory, and needs glibc."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before
