"""`extract_features` on DINOv2-small, from decoded photos and from ready tensors, against bare forward passes."""

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModel

from modeling_locality import extract_features

from .measure import DEVICE, interleave, print_hardware, ratio

MODEL = "facebook/dinov2-small"


@torch.no_grad()
def main() -> None:
    print_hardware()
    model, processor = AutoModel.from_pretrained(MODEL).to(DEVICE), AutoImageProcessor.from_pretrained(MODEL)
    photos = list(np.random.default_rng(0).integers(256, size=(8, 480, 640, 3), dtype=np.uint8))
    pixels = torch.randn(8, 3, 224, 294, device=DEVICE)  # the size that those photos run at
    work = {
        "photos": lambda: extract_features(model, photos, image_processor=processor),
        "pixel_values": lambda: extract_features(model, pixels, image_processor=processor),
        "forward": lambda: model(pixels),
    }
    times = interleave(work, rounds=7)
    for name in ("photos", "pixel_values"):
        print(f"From {name}: {ratio(times, name, 'forward')}")


if __name__ == "__main__":
    main()
