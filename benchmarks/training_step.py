"""Times a training step with the bias and PRR against our plain model, the dense formula, timm and transformers."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import ViTConfig, ViTForImageClassification

from modeling_locality import LocalityViTConfig, LocalityViTForImageClassification
from modeling_locality.core.devices import keep_freed_memory, precision
from modeling_locality.training.optimizers import MuonWithAdamW, OptimizerOptions, parameter_groups

from .measure import DEVICE, interleave, print_hardware, ratio

# Image size, patch size, layers, heads, MLP width and batch size, all at width 192.
SIZES = {
    "compact": (32, 4, 8, 8, 384, 128),
    "tiny-224": (224, 16, 12, 3, 768, 32),
    "tiny-512": (512, 16, 12, 3, 768, 4),
}
VARIANTS = ("dense", "stock", "compiled", "muon", "eager")  # `eager` is the plain model without SDPA


class DenseAttention(nn.Module):
    """Computes one exponential for each pair of patches, as the formula reads, and gives SDPA that mask."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.inner = attention

    def forward(self, states: Tensor, grid: tuple[int, int], *_: Any) -> tuple[Tensor, None]:
        inner = self.inner
        query, key, value = inner.project(states)
        variance, strength = (part[..., 1:].mT for part in inner.gaussian.predict(query, grid))
        places = torch.cartesian_prod(*(torch.arange(side, device=states.device) for side in grid))
        dy, dx = (places[:, None] - places).square().unbind(-1)
        bias = strength * torch.exp(-dy / (2 * variance[..., :1]) - dx / (2 * variance[..., 1:]))
        output = F.scaled_dot_product_attention(query, key, value, F.pad(bias, (1, 0, 1, 0)))
        return inner.o_proj(output.transpose(1, 2).flatten(2)), None


def build(kind: str, size: str) -> Any:
    image, patch, layers, heads, mlp, _ = SIZES[size]
    if kind == "timm":
        return timm.models.VisionTransformer(
            image, patch, num_classes=100, embed_dim=192, depth=layers, num_heads=heads, mlp_ratio=mlp / 192
        )
    fields = {"image_size": image, "patch_size": patch, "num_hidden_layers": layers, "num_attention_heads": heads}
    fields |= {"hidden_size": 192, "intermediate_size": mlp, "num_labels": 100}
    if kind == "transformers":
        return ViTForImageClassification(ViTConfig(**fields))
    options = {} if kind in ("plain", "eager") else {"use_gaussian_bias": True, "pooling": "prr"}
    model = LocalityViTForImageClassification(LocalityViTConfig(**fields, **options))
    model.set_attn_implementation("eager" if kind == "eager" else "sdpa")
    if kind == "dense":
        for layer in model.vit.layers:
            layer.attention = DenseAttention(layer.attention)
    return torch.compile(model, fullgraph=True) if kind == "compiled" else model


def make_step(kind: str, size: str, bf16: bool) -> Callable[[], None]:
    model = build(kind, size).to(DEVICE).train()
    image, *_, batch = SIZES[size]
    pixels = torch.randn(batch, 3, image, image, device=DEVICE)
    labels = torch.randint(100, (batch,), device=DEVICE)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if kind == "muon":
        optimizer = MuonWithAdamW(parameter_groups(model, 1e-4, 0.01, OptimizerOptions(use_muon=True)), fused=True)

    def step() -> None:
        with precision(model, bf16):
            outputs = model(pixels)
        F.cross_entropy(getattr(outputs, "logits", outputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def saved_bytes(kind: str, size: str) -> int:
    """Return how many bytes autograd keeps for the backward pass, apart from the weights."""
    model = build(kind, size).to(DEVICE)
    storages = {}
    image, *_, batch = SIZES[size]

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(torch.randn(batch, 3, image, image, device=DEVICE))
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(count for address, count in storages.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--also", nargs="*", choices=VARIANTS, default=["dense", "stock"])
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    keep_freed_memory()
    print_hardware()
    stock = ["timm", "transformers"] if "stock" in options.also else []
    variants = ["locat", *(kind for kind in options.also if kind != "stock")]
    for size in options.sizes:
        kinds = [*stock, "plain", *variants]
        times = interleave({kind: make_step(kind, size, options.bf16) for kind in kinds}, options.rounds)
        for kind in variants:
            print(f"{size}: {kind} / plain = {ratio(times, kind, 'plain')}", flush=True)
        if stock:
            faster = min(stock, key=lambda kind: statistics.median(times[kind]))
            print(f"{size}: plain / {faster} (the faster) = {ratio(times, 'plain', faster)}", flush=True)
    if "tiny-512" in options.sizes:
        share = saved_bytes("locat", "tiny-512") / saved_bytes("plain", "tiny-512")
        print(f"tiny-512: saved for backward, locat / plain = {share:.3f}x")


if __name__ == "__main__":
    main()
