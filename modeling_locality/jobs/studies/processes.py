"""Several of a study's runs at once, on one device. A small model alone leaves most of a GPU idle."""

import logging
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from ...core.devices import keep_freed_memory, usable_cores
from ...core.errors import Interrupted, UserError
from ...core.progress import show_messages
from ...core.storage import read_record, write_record
from ...recipes.recipe import Recipe
from ...trainer.stopping import StopRequest
from .running import run_all, unfinished

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def _run_share(recipes: Sequence[Recipe], deadline: float, threads: int, start_method: str, report: Path) -> None:
    """Run some recipes, and write the failures into `report`."""
    multiprocessing.set_start_method(start_method, force=True)  # for the data loaders' workers
    torch.set_num_threads(threads)
    keep_freed_memory()
    show_messages(f"[{report.stem}] ")
    try:
        failures = run_all(recipes, deadline)
    except KeyboardInterrupt as interruption:
        logger.warning(str(interruption) or "Interrupted.")
        return
    write_record(report, {"failures": failures})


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
    threads, start_method = max(usable_cores() // max(count, 1), 1), multiprocessing.get_start_method()
    processes, failures = [], []
    with tempfile.TemporaryDirectory() as scratch:
        reports = [Path(scratch, f"{index + 1}.json") for index in range(count)]
        for index, report in enumerate(reports):
            arguments = (pending[index::count], deadline, threads, start_method, report)
            processes.append(multiprocessing.get_context("spawn").Process(target=_run_share, args=arguments))
            processes[-1].start()
        _wait(processes)
        for process, report in zip(processes, reports, strict=True):
            if report.exists():
                failures += read_record(report)["failures"]
            else:
                failures.append(f"Process {report.stem} ended with status {process.exitcode} before its runs did.")
    return failures
