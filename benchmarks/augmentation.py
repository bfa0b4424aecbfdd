"""Crop, flip, AutoAugment and CutMix at 32 px on one thread, against torchvision v2 image by image."""

import statistics

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from modeling_locality import CutMixCollator

from .measure import interleave, print_hardware, ratio

BATCH = 128


def main() -> None:
    torch.set_num_threads(1)
    print_hardware()
    pixels = np.random.default_rng(0).integers(256, size=(BATCH, 32, 32, 3), dtype=np.uint8)
    photos, labels = [Image.fromarray(image) for image in pixels], torch.arange(BATCH) % 100
    collator = CutMixCollator(100, crop_size=32, auto_augment="cifar10")
    per_image = v2.Compose(
        [
            v2.RandomCrop(32, padding=4, padding_mode="reflect"),
            v2.RandomHorizontalFlip(),
            v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    mix = v2.CutMix(num_classes=100)
    rows = [{"image": photo, "label": int(label)} for photo, label in zip(photos, labels, strict=True)]
    cached = [row | {"image": v2.functional.pil_to_tensor(row["image"])} for row in rows]
    work = {
        "torchvision": lambda: mix(torch.stack([per_image(photo) for photo in photos]), labels),
        "PIL rows": lambda: collator(rows),
        "cached rows": lambda: collator(cached),
    }
    times = interleave(work, rounds=60)
    for name, seconds in times.items():
        print(
            f"{name}: {BATCH / statistics.median(seconds):.0f} images/s, {ratio(times, 'torchvision', name)} the rate"
        )


if __name__ == "__main__":
    main()
