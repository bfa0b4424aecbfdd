"""The formulas, written naively, to compare with."""

import math

import torch


def dense_bias(query, module, built_for, grid):
    """(batch, heads, tokens, tokens), one pair of patches at a time."""
    side, eps = max(built_for), 0.1
    while (side - 1) ** 2 / (2 * eps**2) > 32_500:
        eps *= 2
    shift = math.log(side**2 - 1) if side > 1 else 0
    variance = side**2 * torch.sigmoid(module.variance(query) - shift) * min(grid) / min(built_for) + eps
    alpha = torch.nn.functional.softplus(module.strength(query))[..., 0]
    if module.gate is not None:
        gate = module.gate if module.gate_scale is None else (module.gate_scale * module.gate.abs()).tanh()
        alpha = alpha * gate[:, None]
    tokens = query.shape[2]
    prefix = tokens - grid[0] * grid[1]
    bias = query.new_zeros(*query.shape[:3], tokens)
    for p in range(prefix, tokens):
        for t in range(prefix, tokens):
            dy, dx = (
                min(abs(a - b), side - 1)
                for a, b in zip(divmod(p - prefix, grid[1]), divmod(t - prefix, grid[1]), strict=True)
            )
            exponent = -(dy**2) / (2 * variance[:, :, p, 0]) - dx**2 / (2 * variance[:, :, p, 1])
            bias[:, :, p, t] = alpha[:, :, p] * exponent.exp()
    return bias


def naive_metrics(attentions, hidden_states, grid, prefix, patch, renormalize=True):
    """From whole attention maps in float64. `hidden_states` are the blocks' outputs."""
    centres = torch.tensor(
        [(row * patch, column * patch) for row in range(grid[0]) for column in range(grid[1])]
    ).double()
    distances = (centres[:, None] - centres).norm(dim=-1)
    result = {name: [] for name in ("mad", "mad_pixels", "entropy", "self_attention", "prefix_attention")}
    for layer in attentions:
        rows = layer.double()[:, :, prefix:]
        patches = rows[..., prefix:]
        weights = patches / patches.sum(-1, keepdim=True) if renormalize else patches
        pixels = (weights * distances).sum(-1)
        values = (
            pixels / distances.max(),
            pixels,
            -torch.xlogy(weights, weights).sum(-1) / math.log(len(centres)),
            patches.diagonal(dim1=-2, dim2=-1),
            rows[..., :prefix].sum(-1),
        )
        for name, value in zip(result, values, strict=True):
            result[name].append(value.mean((0, 2)).tolist())
    result["outlier_fraction"] = []
    for states in hidden_states:
        norms = states[:, prefix:].double().norm(dim=-1)
        result["outlier_fraction"].append(float((norms > 3 * norms.quantile(0.5, dim=1, keepdim=True)).double().mean()))
        if prefix:
            cosine = torch.cosine_similarity(states[:, prefix:], states[:, :1], dim=-1)
            result.setdefault("cls_patch_cosine", []).append(float(cosine.mean()))
    return result


def assert_metrics(actual, expected, tolerance=1e-5):
    for name, values in expected.items():
        found, wanted = torch.tensor(actual[name]), torch.tensor(values)
        torch.testing.assert_close(
            found, wanted, atol=tolerance, rtol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )
