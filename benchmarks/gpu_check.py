"""Runs the GPU tests and benchmarks offline, within ten minutes, and prints one table for docs/performance.md."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from modeling_locality import GaussianBias, LocalityViTConfig, LocalityViTForSemanticSegmentation, gaussian_attention
from modeling_locality.core.devices import has_fast_bf16, precision
from modeling_locality.models.lean_attention import eager_attention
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


def attention_rows(side: int, batch: int, rounds: int) -> Iterator[Row]:
    """Compare the Triton kernel with eager attention, and time both passes against the mask and FlashAttention."""
    grid = (side, side)
    dtype = torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float16
    bias = GaussianBias(64, 12, grid).to(DEVICE)
    packed = torch.randn(batch, side**2 + 1, 3, 12, 64, device=DEVICE, dtype=dtype, requires_grad=True)
    query, key, value = packed.permute(2, 0, 3, 1, 4)
    direction = torch.randn_like(query)

    def attend(kind: str) -> Tensor:
        if kind == "plain":
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                output = F.scaled_dot_product_attention(query, key, value)
        else:
            output = gaussian_attention(query, key, value, bias(query, grid), implementation=kind)
        torch.autograd.grad(output, packed, direction)
        return output.detach()

    with torch.no_grad():
        mask = bias(query[:1], grid).mask(torch.float32)
        eager, _ = eager_attention(query[:1].float(), key[:1].float(), value[:1].float(), mask, 0.0, 64**-0.5)
    error = float((attend("gaussian_flash")[:1] - eager).norm() / eager.norm())
    del mask, eager
    work = {kind: partial(attend, kind) for kind in ("plain", "sdpa", "gaussian_flash")}
    times = interleave(work, rounds)
    memory = peak_bytes(work["gaussian_flash"]) / max(peak_bytes(work["plain"]), 1)
    name = f"`gaussian_flash` at {side}x{side}"
    yield f"{name}: relative error against eager attention", f"{'failed: ' if not error < 0.02 else ''}{error:.1e}"
    yield f"{name}: time against the mask", ratio(times, "gaussian_flash", "sdpa")
    yield f"{name}: time against plain FlashAttention (goal 1.15)", ratio(times, "gaussian_flash", "plain")
    yield f"{name}: peak memory against plain FlashAttention (goal 1.05)", f"{memory:.2f}x"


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
    parser.add_argument("--rehearse", action="store_true", help="Run small. On a CPU, set TRITON_INTERPRET=1.")
    rehearse = parser.parse_args().rehearse
    if DEVICE.type != "cuda" and not rehearse:
        sys.exit("There is no CUDA GPU here, so nothing was checked.")
    bf16 = has_fast_bf16(DEVICE)
    rows = [test_row()]
    for size in ["compact"] if rehearse else SIZES:
        rows += step_rows(size, bf16, rounds=2 if rehearse else 30)
    for side, batch in [(4, 1)] if rehearse else [(14, 128), (32, 16), (64, 4)]:
        rows += attention_rows(side, batch, rounds=2 if rehearse else 30)
    rows.append(loss_row(2, 64) if rehearse else loss_row(8, 512))
    print_hardware()
    print(f"Steps are in {'bfloat16' if bf16 else 'float32'}.\n")
    print(markdown_table([("Check", "Result"), *rows]))
    sys.exit(any(result.startswith("failed") for _, result in rows))


if __name__ == "__main__":
    main()
