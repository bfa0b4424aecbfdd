"""`analyze` on DINOv2-small: its time against a plain forward pass, and its memory against `output_attentions`."""

import torch
from transformers import AutoImageProcessor, AutoModel

from modeling_locality import analyze

from .measure import DEVICE, interleave, peak_bytes, print_hardware, ratio

MODEL = "facebook/dinov2-small"


@torch.no_grad()
def main() -> None:
    print_hardware()
    model, processor = AutoModel.from_pretrained(MODEL).to(DEVICE), AutoImageProcessor.from_pretrained(MODEL)
    large = torch.randn(8, 3, 518, 518, device=DEVICE)
    streamed = peak_bytes(lambda: analyze(model, large, image_processor=processor, batch_size=8))
    model.set_attn_implementation("eager")
    kept = peak_bytes(lambda: model(large, output_attentions=True))
    model.set_attn_implementation("sdpa")
    print(f"518 px, batch 8: {streamed / 1e6:.0f} MB against {kept / 1e6:.0f} MB = {streamed / kept:.3f}x")

    pixels = torch.randn(16, 3, 224, 224, device=DEVICE)
    work = {
        "analyze": lambda: analyze(model, pixels, image_processor=processor, batch_size=8),
        "forward": lambda: [model(batch) for batch in pixels.split(8)],
    }
    print(f"224 px: analyze / forward = {ratio(interleave(work, rounds=9), 'analyze', 'forward')}")


if __name__ == "__main__":
    main()
