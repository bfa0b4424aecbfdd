"""`classification/fast` against fine-tuned peers with class activation maps. It needs `pip install grad-cam`.

    OMP_NUM_THREADS=1 python -m benchmarks.classify coffee-leaves/ --seconds 180
    OMP_NUM_THREADS=1 python -m benchmarks.classify coffee-leaves/ --seconds 60 --per_class 8 --seeds 0 1 2

The folder has `photos/SPLIT/CLASS/NAME.jpg` for train, val and test, and `masks/SPLIT/NAME.png`, in which 2 marks a
lesion. Masks only score the maps, and choose a peer's method and layer on val. Each photo's map is that of its true
class. Times are the process's CPU seconds. The peers train for `--seconds`, and ours for as long as its recipe takes
from loading the model to saving it. A result is one line of JSON.
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import normalize, pil_to_tensor

import modeling_locality as ml
from benchmarks.measure import print_hardware
from benchmarks.race import MODEL, empty_disk_cache
from modeling_locality.tasks.classification.heatmaps import sharpen

LESION = 2
PEER_SIZE = (192, 384)
PEER_BATCH = 8
# Each peer's weights, its options in timm, its learning rate, and the layers that its maps may come from.
PEERS: dict[str, tuple[str, dict[str, Any], float, list[str]]] = {
    "resnet": ("resnet18.a1_in1k", {}, 1e-3, ["layer1", "layer2", "layer3", "layer4"]),
    "vit": (
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        {"img_size": PEER_SIZE},
        1e-4,
        [f"blocks.{index}.norm1" for index in (3, 5, 7, 9, 11)],
    ),
}
CAM_METHODS = ("GradCAM", "GradCAMPlusPlus", "XGradCAM", "HiResCAM", "GradCAMElementWise", "LayerCAM")


def photos_of(data: Path, split: str) -> list[Path]:
    return sorted((data / "photos" / split).glob("*/*"))


def lesions_of(photo: Path) -> np.ndarray:
    return np.array(Image.open(photo.parents[3] / "masks" / photo.parents[1].name / f"{photo.stem}.png")) == LESION


def map_scores(pairs: Iterable[tuple[Path, Any]], stride: int = 1) -> dict[str, float]:
    """Return the mean pixel AP of photos with a lesion, and the share of them whose map's highest pixel is on one."""
    scores = []
    for photo, heatmap in pairs:
        truth = lesions_of(photo)
        values = F.interpolate(torch.as_tensor(heatmap)[None, None], truth.shape, mode="bilinear")[0, 0].numpy()
        truth, values = truth[::stride, ::stride].ravel(), values[::stride, ::stride].ravel()
        if truth.any():
            scores.append((average_precision_score(truth, values), truth[values == values.max()].mean()))
    return dict(zip(("ap", "peak"), np.mean(scores, axis=0).round(3).tolist(), strict=True))


def draw_photos(data: Path, per_class: int | None, seed: int) -> list[Path]:
    rng = np.random.default_rng(seed)
    chosen = []
    for folder in sorted((data / "photos/train").iterdir()):
        photos = sorted(folder.iterdir())
        chosen += [photos[index] for index in rng.permutation(len(photos))[:per_class]]
    return chosen


def copy_for_training(data: Path, photos: Sequence[Path], folder: Path) -> Path:
    for photo in photos:
        copy = folder / photo.relative_to(data / "photos")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, copy)
    return folder


def run_ours(data: Path, photos: Sequence[Path], seed: int, keep: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, empty_disk_cache():
        folder = copy_for_training(data, photos, Path(scratch, "data"))
        started = time.process_time()
        output_dir = keep or Path(scratch, "run")
        run = ml.train(
            "classification/fast", model=MODEL, data=folder, holdout_fraction=0, output_dir=output_dir, seed=seed
        )
        seconds = time.process_time() - started
        test = photos_of(data, "test")
        lazy = ml.predict(run.folder, test)
        started = time.process_time()
        predictions = list(lazy)
        predicted = time.process_time()
        maps = [each.heatmap(photo.parent.name) for each, photo in zip(predictions, test, strict=True)]
        heatmap_share = (time.process_time() - predicted) / (predicted - started)
    classes = [folder.name for folder in (data / "photos/train").iterdir()]
    peaks = defaultdict(list)  # of the brightest class's map, by whether the photo has a lesion
    for each, photo in zip(predictions, test, strict=True):
        peaks[bool(lesions_of(photo).any())].append(max(each.heatmap(name).max() for name in classes))
    hits = [each.labels[0] == photo.parent.name for each, photo in zip(predictions, test, strict=True)]
    return {
        "seconds": round(seconds),
        "accuracy": np.mean(hits),
        **map_scores(zip(test, maps, strict=True)),
        "heatmap_share": round(heatmap_share, 3),
        "median_peak": {"sound": float(np.median(peaks[False])), "lesion": float(np.median(peaks[True]))},
    }


class Peer:
    """A timm model, fine-tuned on whole photos with flips, AdamW and a cosine schedule that follows the clock."""

    def __init__(self, name: str, classes: list[str]) -> None:
        weights, options, self.rate, self.layers = PEERS[name]
        self.classes = classes
        self.model: Any = timm.create_model(weights, pretrained=True, num_classes=len(classes), **options)
        self.read = cache(self._read)

    def _read(self, photo: Path) -> Tensor:
        image = Image.open(photo).convert("RGB").resize(PEER_SIZE[::-1], Image.Resampling.BICUBIC)
        return normalize(
            pil_to_tensor(image) / 255, self.model.pretrained_cfg["mean"], self.model.pretrained_cfg["std"]
        )

    def train(self, photos: Sequence[Path], seconds: float) -> int:
        head = set(self.model.get_classifier().parameters())
        groups = [[each for each in self.model.parameters() if (each in head) == is_head] for is_head in (False, True)]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups], weight_decay=0.05, fused=True)
        started = time.process_time()
        steps = 0
        while (progress := (time.process_time() - started) / seconds) < 1:
            factor = min(10 * progress, (1 + math.cos(math.pi * progress)) / 2)
            for group, rate in zip(optimizer.param_groups, (self.rate, 3e-3), strict=True):
                group["lr"] = factor * rate
            batch = [photos[index] for index in torch.randperm(len(photos))[:PEER_BATCH]]
            pixels = [self.read(photo).flip([axis for axis in (1, 2) if torch.rand(()) < 0.5]) for photo in batch]
            labels = torch.tensor([self.classes.index(photo.parent.name) for photo in batch])
            F.cross_entropy(self.model(torch.stack(pixels)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        self.model.eval().requires_grad_(False)
        return steps

    def maps(self, photos: Sequence[Path]) -> tuple[float, dict[tuple[str, str], list[np.ndarray]]]:
        """Return the accuracy, and the photos' maps by every method and layer. One backward pass serves them all."""
        import pytorch_grad_cam

        def as_maps(tensor: Tensor) -> Tensor:
            return tensor if tensor.ndim == 4 else tensor[:, 1:].mT.unflatten(2, self.model.patch_embed.grid_size)

        methods = {name: getattr(pytorch_grad_cam, name)(self.model, []) for name in CAM_METHODS}
        modules: list[nn.Module] = [self.model.get_submodule(layer) for layer in self.layers]
        recorder = pytorch_grad_cam.ActivationsAndGradients(self.model, modules, as_maps)
        maps = defaultdict(list)
        hits = []
        for photo in photos:
            pixels = self.read(photo)[None].clone().requires_grad_()
            logits = recorder(pixels)[0]
            label = self.classes.index(photo.parent.name)
            hits.append(int(logits.argmax()) == label)
            logits[label].backward()
            for layer, values, gradients in zip(self.layers, recorder.activations, recorder.gradients, strict=True):
                for name, method in methods.items():
                    cam = method.get_cam_image(pixels, None, None, values.numpy(), gradients.numpy(), False)
                    maps[name, layer].append(np.nan_to_num(cam[0]).clip(0))
        recorder.release()
        return float(np.mean(hits)), maps

    def score(self, data: Path) -> dict[str, Any]:
        val = photos_of(data, "val")
        _, maps = self.maps(val)
        best = max(maps, key=lambda choice: map_scores(zip(val, maps[choice], strict=True), stride=4)["ap"])
        test = photos_of(data, "test")
        accuracy, maps = self.maps(test)
        sharpened = []  # what the peer would gain from our own last step
        for photo, cam in zip(test, maps[best], strict=True):
            patches = F.adaptive_avg_pool2d(torch.from_numpy(cam)[None], (PEER_SIZE[0] // 16, PEER_SIZE[1] // 16))[0]
            sharpened.append(sharpen(patches, self.read(photo)))
        return {
            "accuracy": accuracy,
            **map_scores(zip(test, maps[best], strict=True)),
            "cam": " on ".join(best),
            "sharpened": map_scores(zip(test, sharpened, strict=True)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--per_class", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="+", default=["ours", *PEERS], choices=["ours", *PEERS])
    parser.add_argument("--keep", type=Path, help="keep our run in this folder")
    args = parser.parse_args()
    print_hardware()
    for seed in args.seeds:
        photos = draw_photos(args.data, args.per_class, seed)
        for method in args.methods:
            torch.manual_seed(seed)
            if method == "ours":
                result = run_ours(args.data, photos, seed, args.keep and args.keep / f"seed-{seed}")
            else:
                peer = Peer(method, sorted({photo.parent.name for photo in photos}))
                result = {"seconds": args.seconds, "steps": peer.train(photos, args.seconds), **peer.score(args.data)}
            print(json.dumps({"method": method, "photos": len(photos), "seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main()
