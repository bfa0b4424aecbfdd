"""Checks of the Triton kernels on any device. Run as a script, they use Triton's interpreter on the CPU.

The interpreter must be chosen before Triton is imported, so it needs a process of its own.
"""

import random
import sys

import torch

import modeling_locality as ml
from tests.support.models import LOCAT, scramble, tiny

# Float32 rounds the gradient of a saturated variance by up to 3e-5, with or without the kernel.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def dense_attention(query, key, value, module, grid):
    """The formula in float64, with one exponential for each pair of patches."""
    query, key, value = query.double(), key.double(), value.double()
    prefix = query.shape[2] - grid[0] * grid[1]
    variance, strength = (part[..., prefix:].mT for part in module.predict(query, grid))
    places = torch.cartesian_prod(*(torch.arange(side, device=query.device) for side in grid))
    dy2, dx2 = (places[:, None] - places).abs().clamp_max(max(module.grid) - 1).square().unbind(-1)
    bias = strength * torch.exp(-dy2 / (2 * variance[..., :1]) - dx2 / (2 * variance[..., 1:]))
    scores = query @ key.mT / query.shape[3] ** 0.5 + torch.nn.functional.pad(bias, (prefix, 0, prefix, 0))
    return scores.softmax(-1) @ value


def random_cases(count):
    """(built for, grid, prefix tokens, width, spread of the weights). The first two have tiles that skip the bias."""
    rng = random.Random(0)
    cases = [((20, 20), (19, 17), 1, 24, 0.02), ((40, 40), (3, 40), 5, 16, 0.02), ((2, 3), (9, 12), 0, 128, 0.3)]
    cases += [((1, 1), (1, 1), 5, 16, 0.3), ((8, 8), (8, 8), 0, 64, 0.3), ((4, 4), (5, 29), 2, 32, 0.3)]
    while len(cases) < count:
        sides = [rng.randint(1, 13) for _ in range(4)]
        cases.append((tuple(sides[:2]), tuple(sides[2:]), len(cases) % 6, rng.choice([16, 24, 40, 64, 80]), 0.3))
    return cases


def check_case(case, dtype, device, images=1):
    built_for, grid, prefix, width, spread = case
    torch.manual_seed(0)
    module = scramble(ml.GaussianBias(width, 2, built_for, gated=True, gate_scale=None), spread).to(device)
    module.gate.data = torch.tensor([3.0, -1.0], device=device)
    packed = torch.randn(images, prefix + grid[0] * grid[1], 3, 2, width).to(device, dtype).requires_grad_()
    query, key, value = packed.permute(2, 0, 3, 1, 4)  # strided, as a fused projection gives them
    key = key.mT.contiguous().mT if prefix == 2 else key
    leaves = [packed, *module.parameters()]
    direction = torch.randn(query.shape).to(device, dtype)
    results = []
    for output in (
        ml.gaussian_attention(query, key, value, module(query, grid), implementation="gaussian_flash"),
        dense_attention(query, key, value, module, grid),
    ):
        gradients = torch.autograd.grad(output, leaves, direction.to(output.dtype), retain_graph=True)
        results.append([output, *gradients[0].unbind(2), *gradients[1:]])
    errors = [
        float((found - wanted).detach().norm() / wanted.detach().norm().clamp_min(0.1))
        for found, wanted in zip(*results, strict=True)
    ]
    assert max(errors) < TOLERANCES[dtype], (case, dtype, errors)
    return max(errors)


def check_offsets_past_32_bits(device):
    """The storage spans 3 * 2^30 values, of which only the few that are used are ever touched."""
    module = ml.GaussianBias(16, 1, (2, 2)).to(device)
    small = torch.randn(3, 1, 5, 16).to(device, torch.float16)
    storage = torch.empty(2**31 + 2**30, dtype=torch.float16, device=device)
    expected = ml.gaussian_attention(small, small, small, module(small, (2, 2)), implementation="gaussian_flash")
    for strides in [(2**30 + 16, 80, 16, 1), (16, 48, 2**29 + 48, 1)]:
        spread = storage.as_strided(small.shape, strides).copy_(small)
        found = ml.gaussian_attention(spread, spread, spread, module(small, (2, 2)), implementation="gaussian_flash")
        assert torch.equal(found, expected)


def check_in_a_model(device, backend):
    torch.manual_seed(0)
    model = tiny(**LOCAT, hidden_size=32, num_register_tokens=2, gaussian_bias_blocks=[1]).to(device).train()
    batch = {"pixel_values": torch.randn(2, 3, 12, 20).to(device), "labels": torch.tensor([0, 2]).to(device)}

    def gradients(run):
        return torch.cat([each.flatten() for each in torch.autograd.grad(run(**batch).loss, list(model.parameters()))])

    model.set_attn_implementation("eager")
    expected = gradients(model)
    model.set_attn_implementation("gaussian_flash")
    found = {"plain": gradients(model), "compiled": gradients(torch.compile(model, fullgraph=True, backend=backend))}
    with torch.autocast(device, torch.float16):
        found["autocast"] = gradients(model)
    model.gradient_checkpointing_enable()
    found["checkpointed"] = gradients(model)
    for name, each in found.items():
        assert (each - expected).norm() < (0.05 if name == "autocast" else 5e-3) * expected.norm(), name


if __name__ == "__main__":
    if sys.argv[1] == "model":
        check_in_a_model("cpu", "aot_eager")
        check_offsets_past_32_bits("cpu")
    else:
        print(
            max(
                check_case(case, getattr(torch, sys.argv[1]), "cpu", 1 + index % 2)
                for index, case in enumerate(random_cases(14))
            )
        )
