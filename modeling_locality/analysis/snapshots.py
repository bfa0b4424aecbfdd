"""Packs the attention and features of a few photos, small enough to embed in the report's explorer.

The browser rebuilds a head's attention from its 8-bit queries and keys. If a bias is added to their product, or if
the tokens are few, we store the probabilities instead, in 8 bits on a log scale.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.backbone import Backbone
from ..backbones.hooks import AttentionCall, Hook
from ..metrics.layout import TokenLayout
from ..metrics.tokens import OutlierRule, token_norms
from .features.pca import Palette, PatchSample, leading_directions

CODES_PER_NAT = 24  # With this step, the 255 codes reach down to 2e-5 of a row's largest probability.
_SIMILARITY_RANK = 64


@dataclass
class BlockSnapshot:
    """One block's packed arrays, by name, for each photo."""

    layer: int
    layout: TokenLayout
    heads: int
    photos: list[dict[str, np.ndarray]] = field(default_factory=list)


def _rows_in_8_bits(name: str, rows: Tensor) -> dict[str, np.ndarray]:
    scales = rows.abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    return {name: (rows / scales).round().char().cpu().numpy(), f"{name}Scales": scales.float().cpu().numpy()}


def _keeps_probabilities(call: AttentionCall) -> bool:
    return call.mask is not None or call.layout.window is not None or call.key.shape[2] <= 2 * call.key.shape[3]


def snapshot_bytes(call: AttentionCall) -> int:
    """Return the most that one photo's snapshot of this block can take."""
    _, heads, tokens, width = call.key.shape
    per_token = tokens + 4 if _keeps_probabilities(call) else 2 * width + 8
    if call.mask is not None:  # room for a Gaussian
        per_token += 12
    return len(call.layout.members) * tokens * (heads * per_token + _SIMILARITY_RANK + 11)


def _packed_attention(call: AttentionCall) -> dict[str, np.ndarray]:
    if _keeps_probabilities(call):
        logs = call.logits(slice(1), slice(None))[0].log_softmax(-1)
        peaks = logs.amax(-1, keepdim=True)
        codes = ((peaks - logs) * CODES_PER_NAT).round().clamp_max(255).byte()
        return {"codes": codes.cpu().numpy(), "peaks": peaks.exp().cpu().numpy()}
    query = call.query[0].float() * call.scaling
    key = call.key[0].float()
    # Centring the keys and balancing each channel's scale both reduce rounding errors, and leave the softmax as it is.
    key = key - key.mean(1, keepdim=True)
    balance = ((key.norm(dim=1, keepdim=True) + 1e-6) / (query.norm(dim=1, keepdim=True) + 1e-6)).sqrt()
    return _rows_in_8_bits("queries", query * balance) | _rows_in_8_bits("keys", key / balance)


class SnapshotHook(Hook):
    """Keeps these `layers` of each photo. It takes one photo per batch."""

    def __init__(self, backbone: Backbone, layers: Sequence[int]) -> None:
        self.backbone = backbone
        self.layers = layers
        self._blocks: dict[int, BlockSnapshot] = {}
        self._features: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._gaussians: dict[int, Tensor] = {}  # each patch's two variances and strength, by layer

    def on_gaussians(self, layer: int, variances: Tensor, strengths: Tensor) -> None:
        self._gaussians[layer] = torch.cat([variances, strengths.unsqueeze(-1)], dim=-1)

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        if layer not in self.layers:
            return
        arrays = _packed_attention(call)
        if layer in self._gaussians:
            arrays["gaussians"] = self._gaussians[layer].float().cpu().numpy()
        self._blocks.setdefault(layer, BlockSnapshot(layer, call.layout, call.query.shape[1])).photos.append(arrays)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        if layer not in self.layers:
            return
        states = hidden_states[0, layout.num_prefix :]
        has_final_width = not self.backbone.is_windowed or layer == len(self.backbone.blocks) - 1
        features = self.backbone.final_norm(states) if has_final_width else F.layer_norm(states, states.shape[1:])
        self._features[layer].append((features.float().cpu(), token_norms(states).cpu()))

    def snapshots(self) -> list[BlockSnapshot]:
        for layer, block in self._blocks.items():
            sample = PatchSample()
            grid = (1, *block.layout.grid)
            for features, norms in self._features[layer]:
                sample.add(features.view(*grid, -1), OutlierRule()(norms[None]).view(grid))
            palette = Palette(sample)
            for arrays, (features, norms) in zip(block.photos, self._features[layer], strict=True):
                unit = F.normalize(features)
                basis = leading_directions(unit, min(_SIMILARITY_RANK, *unit.shape))
                arrays |= _rows_in_8_bits("features", unit @ basis)
                arrays |= {"norms": norms.numpy(), "colors": (255 * palette.colors(features)).round().byte().numpy()}
        return [self._blocks[layer] for layer in self.layers]
