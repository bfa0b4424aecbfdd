"""`segmentation/fast` against a U-Net, at equal wall time. It needs `pip install segmentation-models-pytorch`.

    python -m benchmarks.race camvid/ --minutes 2 10 --ignore_index 11 --eval_split test

Each clock starts before the data is read, and stops before the final scoring. A result is one line of JSON.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import modeling_locality as ml
from benchmarks.measure import interleave, print_hardware
from modeling_locality.core.devices import keep_freed_memory
from modeling_locality.core.options import keys_of, parse_options
from modeling_locality.data.loading import Data, load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions

from .unet import UNet

MODEL = "facebook/dinov2-small"
TIMED_PHOTOS = 8
MERGED = 0.5
SCORED = ("default", "int8 and merged")


def load(keys: dict[str, Any]) -> Data:
    names = keys_of(DataOptions) | keys_of(MaskOptions)
    return load_labelled(*parse_options({name: keys[name] for name in keys if name in names}, DataOptions, MaskOptions))


@contextmanager
def empty_disk_cache() -> Iterator[None]:
    """Keep a timed run from gaining by the features that earlier runs have cached."""
    with tempfile.TemporaryDirectory() as folder, patch("huggingface_hub.constants.HF_ASSETS_CACHE", folder):
        yield


def race_unet(keys: dict[str, Any], minutes: float, learning_rate: float) -> dict[str, Any]:
    deadline = time.monotonic() + 60 * minutes
    torch.manual_seed(0)
    rival = UNet(load(keys))
    steps = rival.train(deadline, learning_rate)
    return {"mean_iou": rival.mean_iou(), "steps": steps, "learning_rate": learning_rate}


def race_ours(keys: dict[str, Any], minutes: float, folder: Path) -> dict[str, Any]:
    with empty_disk_cache():
        results = ml.train("segmentation/fast", model=MODEL, max_minutes=minutes, output_dir=folder, **keys).results
    return {name: results[f"eval_{name}"] for name in ("mean_iou", "mean_iou_interval")} | {"steps": results["step"]}


def race_prediction(keys: dict[str, Any], folder: Path) -> dict[str, dict[str, float]]:
    """Return each path's mIoU, and its median milliseconds from a decoded photo to its mask, one photo at a time.

    The paths in torch run in the precision that both models trained in.
    """
    rival = UNet(load(keys | {"max_train_samples": 50}))
    photos = [row["image"] for row in islice(rival.data.rows["eval"], TIMED_PHOTOS)]
    paths: dict[str, tuple[Path, dict[str, Any]]] = {
        "default": (folder, {"bf16": rival.bf16}),
        "merged": (folder, {"bf16": rival.bf16, "merge_tokens": MERGED}),
        "export": (ml.export(folder, folder / "float"), {}),
        "int8": (ml.export(folder, folder / "int8", quantize="int8"), {}),
        "int8 and merged": (ml.export(folder, folder / "fastest", quantize="int8", merge_tokens=MERGED), {}),
    }
    results: dict[str, dict[str, float]] = defaultdict(dict)
    for name in SCORED:
        model, options = paths[name]
        results[name]["mean_iou"] = ml.evaluate(model, **keys, **options)["mean_iou"]

    work: dict[str, Callable[[], object]] = {}
    for name, (model, options) in paths.items():
        work[name] = partial(next, ml.predict(model, cycle(photos), **options))
    work["U-Net"] = partial(next, map(rival.predict, cycle(photos)))
    work["U-Net in onnxruntime"] = partial(next, map(rival.exported(folder / "unet.onnx"), cycle(photos)))
    for name, seconds in interleave(work, 2 * TIMED_PHOTOS).items():
        results[name]["milliseconds"] = round(1000 * statistics.median(seconds))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, nargs="+", default=[2, 10])
    parser.add_argument("--sides", nargs="+", choices=["ours", "unet", "times"], default=["ours", "unet", "times"])
    parser.add_argument("--unet_rates", type=float, nargs="+", default=[1e-3])
    parser.add_argument("--output_dir", type=Path, help="Keep our runs here.")
    parser.add_argument("--ignore_index", type=int)
    parser.add_argument("--eval_split")
    parser.add_argument("--holdout_fraction", type=float)
    args = parser.parse_args()
    keys = {name: getattr(args, name) for name in ("data", "ignore_index", "eval_split", "holdout_fraction")}
    keep_freed_memory()
    print_hardware()

    def show(side: str, minutes: float, result: dict[str, Any]) -> None:
        print(json.dumps({"data": Path(args.data).name, "side": side, "minutes": minutes} | result), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        for minutes in args.minutes:
            folder = Path(args.output_dir or scratch, f"{Path(args.data).name}-{minutes:g}")
            if "ours" in args.sides:
                show("ours", minutes, race_ours(keys, minutes, folder))
            for rate in args.unet_rates if "unet" in args.sides else ():
                show("unet", minutes, race_unet(keys, minutes, rate))
        if "times" in args.sides:
            show("prediction", minutes, race_prediction(keys, folder))


if __name__ == "__main__":
    main()
