"""Speeds up a trained segmenter by merging patch tokens that are alike, after ALGM (CVPR 2024).

The first half of the blocks gets every patch. By then much of a photo is sky, road or wall, whose tokens say nearly the
same. The later blocks get one mean token per group, and the head gets it at each member's place. Unlike ALGM, this
merges only once and keeps a fixed share, which needs no training and exports to ONNX.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ...core.errors import UserError
from ...models import LocalityViTConfig

MAX_SHARE = 0.9


def group_tokens(tokens: Tensor, count: int) -> Tensor:
    """Return the group, from 0 to `count` - 1, of each of the (batch, patches, width) tokens.

    The tokens are ranked in a fixed order that jumps all over the photo. The `count` that least resemble any token
    before them each start a group, and every token joins the start that it resembles most.
    """
    features = F.layer_norm(tokens, tokens.shape[-1:])
    unit = F.normalize(features - features.mean(1, keepdim=True), dim=-1)
    rank = torch.arange(tokens.shape[1], device=tokens.device) * 40_503 % 65_536  # steps by the golden ratio
    redundancy = (unit @ unit.mT).masked_fill(rank >= rank[:, None], -2).amax(-1)
    starts = redundancy.argsort(dim=1)[:, :count]
    return (unit @ _select(unit, starts).mT).argmax(-1)


def _select(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.gather(1, indices.unsqueeze(-1).expand(-1, -1, tokens.shape[-1]))


def _group_means(tokens: Tensor, groups: Tensor, count: int) -> Tensor:
    members = (groups.unsqueeze(1) == torch.arange(count, device=groups.device).unsqueeze(1)).to(tokens.dtype)
    return members @ tokens / members.sum(-1, keepdim=True).clamp_min(1)


class MergingSegmenter(nn.Module):
    """Runs a segmenter with `share` of its patch tokens merged away. The segmenter itself is not changed."""

    def __init__(self, model: PreTrainedModel, share: float) -> None:
        super().__init__()
        config = model.config
        if not 0 < share <= MAX_SHARE:
            raise UserError(f"`merge_tokens` must be a share from 0 to {MAX_SHARE}; got {share}.")
        if config.model_type != LocalityViTConfig.model_type:
            raise UserError("`merge_tokens` needs a ViT, since Swin's windows need every patch in its place.")
        if config.use_gaussian_bias or "rope" in config.position_embedding_type:
            raise UserError("`merge_tokens` cannot serve the Gaussian bias or RoPE, which need every patch's place.")
        self.model = model
        self.config = config
        self.percent = round(100 * share)

    @property
    def base_model(self) -> PreTrainedModel:
        return self.model.base_model

    def forward(self, pixel_values: Tensor, **kwargs: Any) -> Any:
        padded = self.model.pad(pixel_values)
        outputs = BaseModelOutput(hidden_states=self._hidden_states(padded))
        normalize = self.model.segmentation_head.reads_normalized
        maps = self.base_model.feature_maps(outputs, padded.shape, self.model.head_stages, normalize)
        return self.model(pixel_values, feature_maps=maps, **kwargs)

    def _hidden_states(self, pixel_values: Tensor) -> dict[int, Tensor]:
        """Return the stages that the head reads, each with a token for every patch."""
        encoder = self.base_model
        num_prefix = self.config.num_prefix_tokens
        needed = {*self.model.head_stages, *self.config.blocks_read}
        tokens, grid = encoder.embeddings(pixel_values)
        states = {0: tokens}
        groups = None
        for index, layer in enumerate(encoder.layers):
            if index == math.ceil(len(encoder.layers) / 2):
                patches = tokens[:, num_prefix:].float()
                count = patches.shape[1] - patches.shape[1] * self.percent // 100
                with torch.autocast(tokens.device.type, enabled=False):
                    groups = group_tokens(patches, count)
                    means = _group_means(patches, groups, count)
                tokens = torch.cat([tokens[:, :num_prefix], means.to(tokens.dtype)], dim=1)
            tokens = layer(tokens, grid, encoder.jumbo_mlp)
            if index + 1 in needed:
                states[index + 1] = tokens if groups is None else _unmerge(tokens, groups, num_prefix)
        return states


def _unmerge(tokens: Tensor, groups: Tensor, num_prefix: int) -> Tensor:
    return torch.cat([tokens[:, :num_prefix], _select(tokens, groups + num_prefix)], dim=1)
