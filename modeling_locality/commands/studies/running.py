"""Trains a study's runs, one after another or several at once, and scores their features."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from ...core.devices import keep_freed_memory, usable_cores
from ...core.errors import Interrupted, Paused, RunError, UserError
from ...core.files import RUN_RESULTS_FILE
from ...core.options import keys_of
from ...core.progress import show_messages
from ...core.storage import read_record, write_record
from ...data.options import DataOptions, MaskOptions
from ...training.compat import is_worker_importing_script
from ...training.stopping import handling_stop_signals
from ..evaluate import evaluate
from ..recipes.recipe import Recipe
from ..train import run_recipe
from .plan import scores_file

logger = logging.getLogger(__name__)

_DATA_KEYS = keys_of(DataOptions) | keys_of(MaskOptions)


def run_all(recipes: Sequence[Recipe], deadline: float) -> list[str]:
    """Train the runs, and return a message for each that failed. Only a signal or the deadline stops all."""
    failures = []
    for number, recipe in enumerate(recipes, 1):
        # Under a launcher all processes must agree to stop, so the deadline is left to the training loop.
        if number > 1 and time.monotonic() >= deadline and not torch.distributed.is_initialized():
            break
        logger.info(f"Run {number} of {len(recipes)}: {recipe.output_dir}")
        try:
            run_recipe(recipe, deadline)
        except Paused as pause:
            logger.info(f"The time is up. {pause}")
            break
        except Exception as error:
            is_expected = isinstance(error, UserError | RunError)
            if not is_expected and torch.distributed.is_initialized():
                raise  # the other processes may still be in this run, so this one cannot move on to the next
            failures.append(f"{recipe.output_dir}: {error}")
            logger.error(f"This run failed: {error}", exc_info=not is_expected)
        gc.collect()
    return failures


def evaluate_all(recipes: Sequence[Recipe], evaluation: Mapping[str, Any], deadline: float) -> list[str]:
    """Score each finished run that lacks this protocol's scores, and return a message for each that failed."""
    failures = []
    for recipe in recipes:
        run = recipe.output_dir
        output = scores_file(run, evaluation)
        if not (run / RUN_RESULTS_FILE).exists() or (output.exists() and not recipe.overwrite):
            continue
        flags = dict(evaluation)
        if "data" not in flags:  # Read the run's own data as the run did.
            flags = {name: recipe.values[name] for name in recipe.values.keys() & _DATA_KEYS} | flags
        logger.info(f"Scoring {run} with the {evaluation['protocol']} protocol.")
        try:
            evaluate(run, output_dir=output.parent, **flags)
        except (UserError, RunError) as error:
            failures.append(f"{run}: {error}")
        if time.monotonic() >= deadline:
            break
    return failures


def run_in_parallel(recipes: Sequence[Recipe], deadline: float, num_workers: int) -> list[str]:
    """Do what `run_all` does in several processes on one device, because one small model leaves most of a GPU idle."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`parallel` starts its own processes, so it cannot run under a launcher.")
    if is_worker_importing_script():
        raise SystemExit(1)  # the script has no guard, which the parent process explains
    num_workers = min(num_workers, len(recipes))
    threads = max(usable_cores() // max(num_workers, 1), 1)
    context = multiprocessing.get_context("spawn")
    stop_reader, stop_writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, stop_reader, stop_writer:
        workers: dict[Path, BaseProcess] = {}
        for index in range(num_workers):
            # Recipes travel in a file. As large arguments, they would make `start` hang if the worker died early.
            job_file = Path(scratch, f"{index + 1}.pickle")
            job_file.write_bytes(pickle.dumps(recipes[index::num_workers]))
            arguments = (job_file, deadline, threads, multiprocessing.get_start_method(), stop_reader)
            workers[job_file] = context.Process(target=_work, args=arguments)
            workers[job_file].start()
        _wait(list(workers.values()), stop_writer)
        failures = []
        for job_file, worker in workers.items():
            failures += _failures_of(worker, job_file)
    return failures


def _work(job_file: Path, deadline: float, threads: int, start_method: str, stop_reader: Connection) -> None:
    """Train the recipes in `job_file`, and write the failures beside it. Deleting it shows that the worker started."""
    recipes = pickle.loads(job_file.read_bytes())
    job_file.unlink()
    threading.Thread(target=_stop_when_closed, args=[stop_reader], daemon=True).start()
    multiprocessing.set_start_method(start_method, force=True)  # the data loaders start as they would in the parent
    torch.set_num_threads(threads)
    keep_freed_memory()
    show_messages(f"[{job_file.stem}] ")
    try:
        write_record(job_file.with_suffix(".json"), {"failures": run_all(recipes, deadline)})
    except KeyboardInterrupt as interruption:
        logger.warning(str(interruption) or "Interrupted.")


def _stop_when_closed(stop_reader: Connection) -> None:
    """Raise SIGTERM in this process, so that its run saves and stops, once the parent closes the pipe or dies.

    The parent cannot send the signal itself: on Windows, `Process.terminate` kills without running any handler.
    """
    with suppress(EOFError, OSError):
        stop_reader.recv_bytes()
    signal.raise_signal(signal.SIGTERM)


def _wait(workers: Sequence[BaseProcess], stop_writer: Connection) -> None:
    """Wait for the workers. On Ctrl-C or SIGTERM, ask them to stop, and wait until they have saved."""
    received: list[int] = []
    with handling_stop_signals(lambda number, frame: received.append(number)):
        for worker in workers:
            while worker.is_alive():
                worker.join(timeout=0.2)
                if received:
                    stop_writer.close()
    if received:
        name = signal.Signals(received[0]).name
        raise Interrupted(f"Stopped by {name}. Run the same command to resume.", received[0])


def _failures_of(worker: BaseProcess, job_file: Path) -> list[str]:
    if job_file.with_suffix(".json").exists():
        return read_record(job_file.with_suffix(".json"))["failures"]
    was_killed = (worker.exitcode or 0) < 0
    if job_file.exists() and not was_killed:
        raise UserError(
            "The processes that `parallel` starts each import your script again, and they ended while doing so. "
            'Save the script as a file, and put its work, with the call of `study`, under `if __name__ == "__main__":`.'
        )
    return [f"Process {job_file.stem} ended with status {worker.exitcode} before its runs did."]
