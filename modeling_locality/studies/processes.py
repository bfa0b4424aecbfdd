"""Several of a study's runs at once, on one device. A small model alone leaves most of a GPU idle."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

import torch

from ..core.allocator import keep_freed_memory
from ..core.devices import usable_cores
from ..core.errors import Interrupted, UserError
from ..core.messages import show_messages
from ..recipes.recipe import Recipe
from ..trainer.stopping import StopRequest
from .running import run_all, unfinished

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def _run_share(recipes: Sequence[Recipe], deadline: float, threads: int, start_method: str, name: str) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # for the data loaders' workers
    torch.set_num_threads(threads)
    keep_freed_memory()
    show_messages(f"[{name}] ")
    try:
        failures = run_all(recipes, deadline)
    except KeyboardInterrupt as interruption:
        logger.warning(str(interruption) or "Interrupted.")
        return
    raise SystemExit(bool(failures))


def _wait(processes: Sequence[BaseProcess]) -> None:
    """Wait for all. A signal is passed on, so that each run saves."""
    request = StopRequest()
    with request.listening():
        for process in processes:
            while process.is_alive() and not request.number:
                process.join(_POLL_SECONDS)
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()
        if request.number:
            name = signal.Signals(request.number).name
            raise Interrupted(f"Stopped by {name}. Run the same command to resume.", request.number)


def run_side_by_side(recipes: Sequence[Recipe], deadline: float, count: int) -> list[str]:
    """Do what `run_all` does, in `count` processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`parallel` starts its own processes, so it cannot run under a launcher.")
    pending = unfinished(recipes)
    count = min(count, len(pending))
    processes = []
    for index in range(count):
        threads, start_method = max(usable_cores() // count, 1), multiprocessing.get_start_method()
        arguments = (pending[index::count], deadline, threads, start_method, str(index + 1))
        processes.append(multiprocessing.get_context("spawn").Process(target=_run_share, args=arguments))
        processes[-1].start()
    _wait(processes)
    failed = [number for number, process in enumerate(processes, 1) if process.exitcode]
    return [f"Process {number} failed; its lines above start with [{number}]." for number in failed]
