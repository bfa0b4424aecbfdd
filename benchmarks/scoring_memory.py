"""Peak memory of scoring, for few photos and for many. Each figure is a whole process's."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import modeling_locality as ml

from .measure import print_hardware

CASES = (((4500, 3000), 3, 30), ((480, 360), 20, 600))
MEASURED = (
    "import sys; from modeling_locality.cli import main; assert not main(sys.argv[1:]); "
    "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
)


def write_data(root: Path, size: tuple[int, int], count: int) -> None:
    """The same photos with masks in `segmentation`, and in class folders in `classification`."""
    rng = np.random.default_rng(0)
    for split, number in (("train", 2), ("val", count)):
        for index in range(number):
            ids = rng.integers(2, size=(6, 9), dtype=np.uint8)
            mask = Image.fromarray(ids).resize(size, Image.Resampling.NEAREST)
            photo = Image.fromarray(200 * ids).resize(size).convert("RGB")
            for image, name in (
                (mask, f"segmentation/masks/{split}/{index}.png"),
                (photo, f"segmentation/images/{split}/{index}.jpg"),
                (photo, f"classification/{split}/{index % 2}/{index}.jpg"),
            ):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                image.save(root / name)


def peak_megabytes(*arguments: object) -> float:
    done = subprocess.run([sys.executable, "-c", MEASURED, *map(str, arguments)], capture_output=True, check=True)
    return int(done.stdout.split()[-1]) / 1024


def peaks(root: Path) -> dict[str, float]:
    config = ml.LocalityViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32)
    ml.LocalityViTModel(config).save_pretrained(root / "source")
    found = {}
    for task in ("segmentation", "classification"):
        data, run = ("--data", root / task), root / f"{task}-run"
        start = ("--model", root / "source", "--max_steps", 1, "--output_dir", run)
        found[f"train, {task}"] = peak_megabytes("train", f"{task}/finetune", *data, *start)
        found[f"evaluate, {task}"] = peak_megabytes("evaluate", run, *data)
    return found


def main() -> None:
    print_hardware()
    for size, *counts in CASES:
        results = []
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                write_data(Path(folder), size, count)
                results.append(peaks(Path(folder)))
        for name, few in results[0].items():
            many = results[1][name]
            print(f"{name}, {size[0]}x{size[1]}, {counts} photos: {few:.0f} and {many:.0f} MB, {many / few:.2f}x")


if __name__ == "__main__":
    main()
