"""Runs the GPU tests and benchmarks offline, within ten minutes, and prints one table for docs/performance.md."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch

from modeling_locality import LocalityViTConfig, LocalityViTForSemanticSegmentation
from modeling_locality.core.devices import has_fast_bf16, precision
from modeling_locality.reports.formatting import markdown_table

from .measure import DEVICE, interleave, peak_bytes, print_hardware, ratio
from .training_step import SIZES, make_step, saved_bytes

TEST_SECONDS = 360
Row = tuple[str, str]


def test_row() -> Row:
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-m", "gpu", "tests/gpu"]
    try:
        done = subprocess.run(
            command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, timeout=TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "Tests", f"failed: over {TEST_SECONDS} s"
    print(done.stdout, done.stderr, file=sys.stderr)
    summary = done.stdout.strip().rpartition("\n")[2]
    return "Tests", f"failed: {summary}" if done.returncode else summary


def step_rows(size: str, bf16: bool, rounds: int) -> Iterator[Row]:
    steps = {kind: make_step(kind, size, bf16) for kind in ("plain", "locat", "transformers")}
    times = interleave(steps, rounds)
    yield f"{size}: a step with the bias and PRR, against plain", ratio(times, "locat", "plain")
    yield f"{size}: a plain step, against transformers' ViT", ratio(times, "plain", "transformers")
    plain, biased = (peak_bytes(steps[kind]) / 1e6 for kind in ("plain", "locat"))
    yield f"{size}: a step's peak memory, plain and with the bias", f"{plain:.0f} and {biased:.0f} MB"
    share = saved_bytes("locat", size) / saved_bytes("plain", size)
    yield f"{size}: saved for the backward pass, against plain", f"{share:.2f}x"


def loss_row(batch: int, side: int) -> Row:
    sizes = {"hidden_size": 192, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 768}
    model = LocalityViTForSemanticSegmentation(LocalityViTConfig(num_labels=150, **sizes)).to(DEVICE)
    pixels = torch.randn(batch, 3, side, side, device=DEVICE)
    masks = torch.randint(150, (batch, side, side), device=DEVICE)

    def step(loss_only: bool) -> None:
        with precision(model, False):
            model(pixels, masks, loss_only=loss_only).loss.backward()

    parts, whole = (peak_bytes(partial(step, loss_only)) / 1e6 for loss_only in (True, False))
    return f"The loss of {batch} masks, 150 classes, {side} px, in parts and whole", f"{parts:.0f} and {whole:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="Run at a small size, also without a GPU.")
    rehearse = parser.parse_args().rehearse
    if DEVICE.type != "cuda" and not rehearse:
        sys.exit("There is no CUDA GPU here, so nothing was checked.")
    bf16 = has_fast_bf16(DEVICE)
    rows = [test_row()]
    for size in ["compact"] if rehearse else SIZES:
        rows += step_rows(size, bf16, rounds=2 if rehearse else 30)
    rows.append(loss_row(2, 64) if rehearse else loss_row(8, 512))
    print_hardware()
    print(f"Steps are in {'bfloat16' if bf16 else 'float32'}.\n")
    print(markdown_table([("Check", "Result"), *rows]))
    sys.exit(rows[0][1].startswith("failed"))


if __name__ == "__main__":
    main()
