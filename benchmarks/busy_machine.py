"""Times `quickstart` alone, beside a busy loop on every core, and alone with OpenMP's default spin."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from modeling_locality.core.devices import usable_cores
from modeling_locality.core.storage import read_record

from .measure import Times, print_hardware, ratio

OPENMP_DEFAULTS = {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"}


def training_seconds(epochs: int, loops: int, environment: Mapping[str, str]) -> float:
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(loops)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--num_train_epochs", str(epochs), "--use_cpu", "--output_dir", folder]
            command = [sys.executable, "-m", "modeling_locality", "train", "quickstart", *flags]
            subprocess.run(command, env={**os.environ, **environment}, check=True, capture_output=True)
            return read_record(Path(folder, "all_results.json"))["train_runtime"]
    finally:
        for process in busy:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_hardware()
    times: Times = {"alone": [], "busy": [], "stock": []}
    for _ in range(options.rounds):
        times["alone"].append(training_seconds(options.epochs, 0, {}))
        times["busy"].append(training_seconds(options.epochs, usable_cores(), {}))
        times["stock"].append(training_seconds(options.epochs, 0, OPENMP_DEFAULTS))
    print(f"busy / alone = {ratio(times, 'busy', 'alone')}")
    print(f"alone / alone with OpenMP's defaults = {ratio(times, 'alone', 'stock')}")


if __name__ == "__main__":
    main()
