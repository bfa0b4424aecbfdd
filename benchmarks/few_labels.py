"""mIoU against the number of masks. It needs `pip install segmentation-models-pytorch`.

    python -m benchmarks.few_labels camvid/ --ignore_index 11 --eval_split test --results camvid.jsonl

Each seed draws half of the training split as the user's photos, of which some get their masks. Every run has the same
minutes, and trains without a holdout. A result is one line of JSON, and runs that are in `--results` are not repeated.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.stats import spearmanr

import modeling_locality as ml
from benchmarks.measure import print_hardware
from benchmarks.race import MODEL, empty_disk_cache, load
from modeling_locality.analysis.features.disk_cache import DiskCache
from modeling_locality.core.devices import keep_freed_memory
from modeling_locality.data.loading import Data
from modeling_locality.data.rows import ImageRows
from modeling_locality.metrics.iou import ConfusionMatrix
from modeling_locality.models import IGNORE
from modeling_locality.tasks.segmentation.predictions import predict_masks
from modeling_locality.tasks.task import PredictionOptions

from .unet import UNet

CLICKS_PER_CLASS = 3


class Method(NamedTuple):
    suggests: bool = False
    cutmix_views: bool = False
    unlabeled: bool = False
    clicks: bool = False


METHODS = {
    "unet": Method(),
    "random": Method(),
    "views": Method(cutmix_views=True),
    "suggested": Method(suggests=True),
    "cutmix": Method(suggests=True, cutmix_views=True),
    "full": Method(suggests=True, cutmix_views=True, unlabeled=True),
    "clicks": Method(suggests=True, cutmix_views=True, unlabeled=True, clicks=True),
}


def write_photos(rows: ImageRows, indices: list[int], folder: Path) -> list[Path]:
    """Copy photos into a folder, each named by its index."""
    folder.mkdir(parents=True)
    paths = []
    for index in indices:
        source = Path(str(rows.records[index].image))
        paths.append(folder / f"{index}{source.suffix}")
        paths[-1].write_bytes(source.read_bytes())
    return paths


def write_masks(rows: ImageRows, indices: list[int], folder: Path) -> None:
    write_photos(rows, indices, folder / "images")
    (folder / "masks").mkdir()
    for index in indices:
        mask = rows[index]["mask"]
        Image.fromarray(mask.masked_fill(mask == IGNORE, 255).byte().numpy()).save(folder / "masks" / f"{index}.png")


def write_clicks(rows: ImageRows, indices: list[int], folder: Path, names: list[str], seed: int) -> None:
    """Write LabelMe files with points on random pixels of each class that a photo has."""
    rng = np.random.default_rng(seed)
    for index, path in zip(indices, write_photos(rows, indices, folder), strict=True):
        mask = rows[index]["mask"].numpy()
        shapes = []
        for class_id in np.unique(mask[mask != IGNORE]):
            for y, x in rng.choice(np.argwhere(mask == class_id), CLICKS_PER_CLASS).tolist():
                shapes.append({"label": names[class_id], "shape_type": "point", "points": [[x, y]]})
        labels = {"shapes": shapes, "imagePath": path.name, "imageHeight": mask.shape[0], "imageWidth": mask.shape[1]}
        path.with_suffix(".json").write_text(json.dumps(labels))


def score(folder: Path, data: Data) -> dict[str, float]:
    """Score a run as `evaluate` does, but with the disk cache, because most runs share their frozen backbone.

    With two classes, also return the second one's IoU, its predicted area as a share of the true one, and the rank
    correlation of the photos' doubt with their error.
    """
    model = ml.LocalityViTForSemanticSegmentation.from_pretrained(folder)
    processor = ml.LocalityImageProcessor.from_pretrained(folder)
    cache = DiskCache(model.base_model, model.head_inputs, "benchmark")

    def from_cache(_: object, args: tuple, kwargs: dict[str, Any]) -> tuple:
        return args, kwargs | {"feature_maps": [maps.float() for maps in cache(kwargs["pixel_values"])]}

    model.register_forward_pre_hook(from_cache, with_kwargs=True)
    rows = data.rows["eval"]
    matrix = ConfusionMatrix(len(data.class_names))
    doubts = []
    errors = []
    for row, prediction in zip(rows, predict_masks(model, processor, rows, PredictionOptions()), strict=True):
        scores = matrix.add_image(torch.from_numpy(prediction.mask), row["mask"]).compute()
        doubts.append(prediction.doubt)
        errors.append(1 - scores["mean_iou"])
    scores = matrix.compute()
    if len(data.class_names) != 2:
        return {"mean_iou": scores["mean_iou"]}
    return {
        "mean_iou": scores["mean_iou"],
        "iou": scores["per_class_iou"][1],
        "area": float(matrix.counts[:, 1].sum() / matrix.counts[1].sum()),
        "doubt_correlation": float(spearmanr(doubts, errors).statistic),
    }


def run(splits: dict[str, Data], name: str, masks: int, seed: int, minutes: float, scratch: Path) -> dict[str, Any]:
    """Train one method on this many masks, or on all of them if `masks` is 0, and return its scores on `splits`."""
    data = splits[""]
    method = METHODS[name]
    rows = data.rows["train"]
    assert isinstance(rows, ImageRows)
    labelled = list(range(len(rows)))
    keys: dict[str, Any] = {"cutmix_views": method.cutmix_views and masks > 0, "class_names": data.class_names}
    if masks:
        own = np.random.default_rng(seed).permutation(len(rows))[: len(rows) // 2].tolist()
        write_photos(rows, own, scratch / "photos")
        labelled = own[:masks]
        if method.suggests:
            labelled = [int(Path(str(path)).stem) for path in ml.suggest(MODEL, scratch / "photos", count=masks)]
        if method.unlabeled:
            keys["unlabeled_data"] = scratch / "photos"

    if name == "unet":
        deadline = time.monotonic() + 60 * minutes
        torch.manual_seed(seed)
        subset = ImageRows([rows.records[index] for index in labelled], rows.decode)
        rival = UNet(replace(data, rows=data.rows | {"train": subset}))
        steps = rival.train(deadline, learning_rate=1e-3)
        return {"mean_iou": rival.mean_iou(), "steps": steps}

    if method.clicks:
        write_clicks(rows, labelled, scratch / "data", data.class_names, seed)
        keys["sparse_labels"] = True
    else:
        write_masks(rows, labelled, scratch / "data")
        keys["ignore_index"] = 255
    keys |= {"data": scratch / "data", "holdout_fraction": 0, "max_minutes": minutes, "seed": seed}
    with empty_disk_cache():
        trained = ml.train("segmentation/fast", model=MODEL, output_dir=scratch / "run", locality_images=0, **keys)
    scores: dict[str, float] = {}
    for prefix, split in splits.items():
        scores |= {prefix + key: value for key, value in score(trained.folder, split).items()}
    return scores | {"steps": trained.results["step"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["random", "full", "unet"])
    parser.add_argument("--masks", type=int, nargs="+", default=[1, 5, 20, 0], help="0 stands for all.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--ignore_index", type=int)
    parser.add_argument("--eval_split")
    parser.add_argument("--validation_split", help="Score our runs on this split too.")
    parser.add_argument("--cpu_time", action="store_true", help="Count this process's minutes, on a busy machine.")
    args = parser.parse_args()
    if args.cpu_time:
        time.monotonic = time.process_time
    keep_freed_memory()
    print_hardware()
    keys = {"data": args.data, "ignore_index": args.ignore_index}
    splits = {"": load(keys | {"eval_split": args.eval_split})}
    if args.validation_split:
        splits["validation_"] = load(keys | {"eval_split": args.validation_split})
    args.results.touch()

    for seed, masks, name in product(args.seeds, args.masks, args.methods):
        key = {"data": Path(args.data).name, "method": name, "masks": masks, "seed": seed, "minutes": args.minutes}
        if any(key.items() <= json.loads(line).items() for line in args.results.read_text().splitlines()):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            line = json.dumps(key | run(splits, name, masks, seed, args.minutes, Path(scratch)))
        print(line, flush=True)
        with args.results.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
