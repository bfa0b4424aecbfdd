"""Compares ways to draw a class's heat map for a ViT classifier that has no patch head.

    python -m benchmarks.heatmap_methods runs/classification/finetune coffee-leaves/
    python -m benchmarks.heatmap_methods google/vit-base-patch16-224 coco/

The data is laid out as `benchmarks.classify` needs it, and its val photos are scored. Or it has COCO's `images/` and
`instances.json`, and the model is an ImageNet classifier. Each cell is the mean pixel AP before and after sharpening.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from sklearn.metrics import average_precision_score
from torch import Tensor

import modeling_locality as ml
from benchmarks.classify import lesions_of, photos_of
from modeling_locality.models import resize
from modeling_locality.tasks.classification.heatmaps import gradient_heatmap, sharpen

# For some of COCO's categories, a close class of ImageNet.
IMAGENET_IDS = {"airplane": 404, "banana": 954, "bear": 294, "bed": 564, "bicycle": 671, "bottle": 907, "broccoli": 937}
IMAGENET_IDS |= {"bus": 654, "car": 817, "cat": 281, "clock": 892, "couch": 831, "cow": 345, "cup": 968, "dog": 207}
IMAGENET_IDS |= {"elephant": 386, "horse": 339, "keyboard": 508, "laptop": 620, "motorcycle": 670, "orange": 950}
IMAGENET_IDS |= {"pizza": 963, "refrigerator": 760, "sheep": 348, "toilet": 861, "train": 466, "truck": 717, "tv": 851}
IMAGENET_IDS |= {"umbrella": 879, "zebra": 340}


def examples(data: Path, label_ids: dict[str, int]) -> Iterator[tuple[Path, int, np.ndarray]]:
    """Yield photos, each with a class and that class's mask."""
    for photo in photos_of(data, "val"):
        if lesions_of(photo).any():
            yield photo, label_ids[photo.parent.name], lesions_of(photo)
    if (data / "instances.json").exists():
        coco = COCO(data / "instances.json")
        for image_id, image in coco.imgs.items():
            masks = defaultdict(list)
            for each in coco.imgToAnns[image_id]:
                masks[coco.cats[each["category_id"]]["name"]].append(coco.annToMask(each))
            for name in sorted(masks.keys() & IMAGENET_IDS.keys()):
                if (mask := np.any(masks[name], axis=0)).mean() > 0.01:
                    yield data / "images" / image["file_name"], IMAGENET_IDS[name], mask


def other_maps(model: Any, pixel_values: Tensor, class_id: int) -> dict[str, Tensor]:
    """Return each method's relevance of every token."""
    normalized = []
    norm = model.base_model.layers[-1].layernorm_before
    with norm.register_forward_hook(lambda module, inputs, output: normalized.append(output)):
        outputs = model(pixel_values[None], output_attentions=True)
    target = outputs.logits[0, class_id] - outputs.logits.mean()
    token_gradients, *gradients = torch.autograd.grad(target, [*normalized, *outputs.attentions])
    pairs = zip(outputs.attentions, gradients, strict=True)
    weighted = [(attention.detach() * gradient)[0].relu().mean(0) for attention, gradient in pairs]
    rollout = torch.eye(len(weighted[0]))[0]
    for block in reversed(weighted):
        rollout = rollout + rollout @ block
    channel_weights = token_gradients[0, model.config.num_prefix_tokens :].mean(0)
    return {
        "Grad-CAM on the last block": (normalized[0][0].detach() @ channel_weights).relu(),
        "Gradient-weighted attention, rolled out": rollout,
        "Gradient-weighted attention, summed": torch.stack(weighted).sum((0, 1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    model = ml.convert(args.model).eval()
    processor = model.image_processor
    if processor.do_center_crop:  # the masks cover whole photos
        processor.size, processor.do_center_crop = processor.crop_size, False
    scores = defaultdict(list)
    for photo, class_id, mask in examples(args.data, model.config.label2id):
        pixel_values = processor(Image.open(photo).convert("RGB"), return_tensors="pt").pixel_values[0]
        ours = gradient_heatmap(model, pixel_values, class_id)
        truth = mask[::2, ::2]
        for name, values in (other_maps(model, pixel_values, class_id) | {"LayerCAM, summed": ours}).items():
            coarse = values.flatten()[-ours.numel() :].view_as(ours)
            maps = [coarse, sharpen(coarse, pixel_values)]
            maps = [resize(each[None, None], truth.shape).flatten() for each in maps]
            scores[name].append([average_precision_score(truth.ravel(), each) for each in maps])
    for name, pairs in scores.items():
        plain, sharpened = 100 * np.mean(pairs, axis=0)
        print(f"{name}: {plain:.1f} / {sharpened:.1f} on {len(pairs)} maps")


if __name__ == "__main__":
    main()
