# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Swin (arXiv 2103.14030) with an optional Gaussian attention bias and PRR.

The blocks have the tensor names and outputs of transformers' Swin, but their windows are fixed when they are built.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GradientCheckpointingLayer
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .attention import LocalityAttention, bias_of_block
from .configuration_locality_swin import LocalitySwinConfig
from .gaussian_bias import Grid
from .modeling_base import LocalityPreTrainedModel, OptionalOutputs
from .modeling_tasks import BackboneModel, ClassificationModel, SegmentationModel
from .prr import refine

BLOCKED = -100.0  # the logit between tokens that are neighbours only because the grid was rolled


def to_windows(maps: Tensor, window: int) -> Tensor:
    """Cut (batch, rows, columns, width) maps into (batch * windows, window^2, width) windows."""
    cut = maps.unflatten(2, (-1, window)).unflatten(1, (-1, window))
    return cut.transpose(2, 3).reshape(-1, window * window, maps.shape[-1])


def from_windows(windows: Tensor, window: int, rows: int, columns: int) -> Tensor:
    """Join windows back into (batch, rows, columns, width) maps."""
    cut = windows.reshape(-1, rows // window, columns // window, window, window, windows.shape[-1])
    return cut.transpose(2, 3).reshape(-1, rows, columns, windows.shape[-1])


def shift_mask(maps: Tensor, window: int, shift: int) -> Tensor:
    """Return (windows, window^2, window^2) logits for a (batch, rows, columns, width) grid rolled back by `shift`."""
    row_wrapped = torch.arange(maps.shape[1], device=maps.device) >= maps.shape[1] - shift
    column_wrapped = torch.arange(maps.shape[2], device=maps.device) >= maps.shape[2] - shift
    wrapped = 2 * row_wrapped[:, None] + column_wrapped  # Tokens may attend only to those with the same number.
    sides = to_windows(wrapped[None, :, :, None], window)
    return (sides != sides.mT).to(maps.dtype) * BLOCKED


class RelativePositionBias(nn.Module):
    """A learned logit for each head and each offset between two tokens of a window."""

    def __init__(self, num_heads: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, num_heads))

    def forward(self) -> Tensor:
        """Return the (1, heads, window^2, window^2) logits."""
        window = self.window
        token = torch.arange(window * window, device=self.relative_position_bias_table.device)
        row = token // window
        column = token % window
        dy = row[:, None] - row + window - 1
        dx = column[:, None] - column + window - 1
        return self.relative_position_bias_table[dy * (2 * window - 1) + dx].permute(2, 0, 1).contiguous()[None]


def pad_to_multiple(maps: Tensor, step: int) -> Tensor:
    """Pad (batch, rows, columns, width) at the bottom and the right."""
    return F.pad(maps, (0, 0, 0, -maps.shape[2] % step, 0, -maps.shape[1] % step))


class LocalitySwinPatches(nn.Module):
    """Pads (batch, channels, height, width) pixels to whole patches, and projects them to (batch, tokens, width)."""

    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__()
        self.size = config.patch_size
        self.projection = nn.Conv2d(config.num_channels, config.embed_dim, self.size, stride=self.size)

    def forward(self, pixel_values: Tensor) -> Tensor:
        height, width = pixel_values.shape[2:]
        padded = F.pad(pixel_values.to(self.projection.weight.dtype), (0, -width % self.size, 0, -height % self.size))
        return self.projection(padded).flatten(2).transpose(1, 2)


class LocalitySwinEmbeddings(nn.Module):
    """The (batch, tokens, width) patches after a LayerNorm. Swin has no position table and no CLS."""

    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__()
        self.patch_embeddings = LocalitySwinPatches(config)
        self.norm = nn.LayerNorm(config.embed_dim)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.dropout(self.norm(self.patch_embeddings(pixel_values)))


class LocalitySwinMerging(nn.Module):
    """Joins each 2x2 square of (batch, tokens, width) into one token of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)
        self.norm = nn.LayerNorm(4 * width)

    def forward(self, hidden_states: Tensor, grid: Grid) -> Tensor:
        maps = pad_to_multiple(hidden_states.unflatten(1, grid), 2)
        squares = maps.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        joined = squares.permute(0, 1, 3, 4, 2, 5).flatten(3).flatten(1, 2)  # column by column within a square
        return self.reduction(self.norm(joined))


class LocalitySwinAttention(LocalityAttention):
    """Attention within windows, with Swin's relative position bias, and LocAt's Gaussian on window coordinates."""

    def __init__(self, config: LocalitySwinConfig, width: int, heads: int, window: int, block: int) -> None:
        super().__init__(config, width, heads, config.qkv_bias)
        self.window = (window, window)
        self.relative_position_bias = RelativePositionBias(heads, window)
        self.gaussian = bias_of_block(config, block, width, heads, self.window)

    def forward(
        self, windows: Tensor, blocked: Tensor | None = None, output_attentions: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Attend within (images * windows, tokens, width) windows. `blocked` is the result of `shift_mask`."""
        query, key, value = self.project(windows)
        mask = self.relative_position_bias()
        if blocked is not None:
            mask = mask + blocked.unsqueeze(1).repeat(windows.shape[0] // blocked.shape[0], 1, 1, 1)
        gaussian = None if self.gaussian is None else self.gaussian(query, self.window)
        return self.attend(query, key, value, gaussian, mask, eager=output_attentions)


class LocalitySwinMLP(nn.Module):
    """A block's MLP over (batch, tokens, width)."""

    def __init__(self, config: LocalitySwinConfig, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, int(config.mlp_ratio * width))
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(int(config.mlp_ratio * width), width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(hidden_states)))


class LocalitySwinLayer(GradientCheckpointingLayer):
    """One block over (batch, tokens, width). Every second block shifts its windows by half their size."""

    def __init__(self, config: LocalitySwinConfig, stage: int, position: int) -> None:
        super().__init__()
        width = config.embed_dim * 2**stage
        shorter_side = min(config.stage_grid(stage))
        self.window_size = min(config.window_size, shorter_side)
        self.shift_size = self.window_size // 2 if position % 2 and shorter_side > self.window_size else 0
        index = sum(config.depths[:stage]) + position
        self.attention = LocalitySwinAttention(config, width, config.num_heads[stage], self.window_size, index + 1)
        self.layernorm_before = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.layernorm_after = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.mlp = LocalitySwinMLP(config, width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        depth = index / max(config.num_blocks - 1, 1)
        self.drop_path_rate = config.drop_path_rate * depth

    def _drop_path(self, branch: Tensor) -> Tensor:
        """Apply stochastic depth with the same random numbers as transformers' Swin."""
        if not self.training or not self.drop_path_rate:
            return branch
        survival = 1 - self.drop_path_rate
        survives = torch.rand(len(branch), 1, 1, dtype=branch.dtype, device=branch.device).add_(survival).floor_()
        return branch / survival * survives

    def forward(
        self, hidden_states: Tensor, grid: Grid, output_attentions: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        window = self.window_size
        shift = self.shift_size
        maps = pad_to_multiple(self.layernorm_before(hidden_states).unflatten(1, grid), window)
        blocked = None
        if shift:
            maps = maps.roll((-shift, -shift), (1, 2))
            blocked = shift_mask(maps, window, shift)
        attended, probabilities = self.attention(to_windows(maps, window), blocked, output_attentions)
        maps = from_windows(self.dropout(attended), window, maps.shape[1], maps.shape[2])
        if shift:
            maps = maps.roll((shift, shift), (1, 2))
        hidden_states = hidden_states + self._drop_path(maps[:, : grid[0], : grid[1]].flatten(1, 2))
        return self.dropout(self.mlp(self.layernorm_after(hidden_states))) + hidden_states, probabilities


class LocalitySwinStage(nn.Module):
    """Halves the grid of (batch, tokens, width), unless it is the first stage, and then runs its blocks."""

    def __init__(self, config: LocalitySwinConfig, index: int) -> None:
        super().__init__()
        self.downsample = LocalitySwinMerging(config.embed_dim * 2 ** (index - 1)) if index else None
        self.blocks = nn.ModuleList(LocalitySwinLayer(config, index, place) for place in range(config.depths[index]))

    def forward(self, hidden_states: Tensor, grid: Grid, optional: OptionalOutputs) -> Tensor:
        """Run the stage on tokens that lie on `grid`."""
        if self.downsample is not None:
            hidden_states = self.downsample(hidden_states, grid)
            grid = ((grid[0] + 1) // 2, (grid[1] + 1) // 2)
        for block in self.blocks:
            hidden_states, probabilities = block(hidden_states, grid, optional.wants_attentions)
            if optional.wants_attentions:
                optional.attentions.append(probabilities)
        return hidden_states


class LocalitySwinPreTrainedModel(LocalityPreTrainedModel):
    """The base of Swin and of its task models, which initialises their weights."""

    config: LocalitySwinConfig
    base_model_prefix = "swin"
    _no_split_modules = ["LocalitySwinLayer"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, RelativePositionBias):
            init.trunc_normal_(module.relative_position_bias_table, std=self.config.initializer_range)


class LocalitySwinModel(LocalitySwinPreTrainedModel):
    """The encoder, for any height and width.

    `last_hidden_state` is (batch, tokens, width), after the final LayerNorm and before PRR. `hidden_states` holds the
    embedding and each stage's output, and `attentions` each block's (batch * windows, heads, tokens, tokens).
    """

    _auto_class = "AutoModel"

    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__(config)
        stages = range(len(config.depths))
        self.embeddings = LocalitySwinEmbeddings(config)
        self.layers = nn.ModuleList(LocalitySwinStage(config, index) for index in stages)
        self.layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.stride = config.patch_size * 2 ** stages[-1]
        self.stage_widths = [config.embed_dim * 2**index for index in (0, *stages)]
        self.pooled_width = config.hidden_size
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.patch_embeddings

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        config = self.config
        if pixel_values.ndim != 4 or pixel_values.shape[1] != config.num_channels:
            shape = tuple(pixel_values.shape)
            raise ValueError(f"`pixel_values` must be (batch, {config.num_channels}, height, width); got {shape}.")
        optional = OptionalOutputs(config, kwargs)
        hidden_states = self.embeddings(pixel_values)
        optional.add_stage(hidden_states)
        for index, stage in enumerate(self.layers):
            grid = config.stage_grid(max(index - 1, 0), pixel_values.shape[2:])
            hidden_states = stage(hidden_states, grid, optional)
            optional.add_stage(hidden_states)
        tokens = self.layernorm(hidden_states)
        refined = refine(tokens, config.num_heads[-1], tokens.shape[1]) if config.pooling == "prr" else tokens
        return BaseModelOutputWithPooling(tokens, refined.mean(1), **optional.fields(tokens))

    def feature_maps(self, outputs: Any, shape: Sequence[int], stages: Sequence[int], normalize: bool) -> list[Tensor]:
        """Return each stage as (batch, width, rows, columns). Only the last stage's LayerNorm has weights."""
        maps = []
        for stage in stages:
            stage %= len(outputs.hidden_states)
            tokens = outputs.hidden_states[stage]
            if normalize and stage == len(self.layers):
                tokens = self.layernorm(tokens)
            elif normalize:
                tokens = F.layer_norm(tokens, tokens.shape[-1:])
            maps.append(tokens.mT.unflatten(2, self.config.stage_grid(max(stage - 1, 0), shape[-2:])))
        return maps


class LocalitySwinForImageClassification(ClassificationModel, LocalitySwinPreTrainedModel):
    """Swin with a classifier, which gives (batch, classes) logits and trains on class ids or soft targets."""

    encoder_class = LocalitySwinModel


class LocalitySwinForSemanticSegmentation(SegmentationModel, LocalitySwinPreTrainedModel):
    """Swin with a segmentation head, which gives (batch, classes, height, width) logits."""

    encoder_class = LocalitySwinModel


class LocalitySwinBackbone(BackboneModel, LocalitySwinPreTrainedModel):
    """Swin as a backbone, which gives (batch, width, rows, columns) feature maps."""

    encoder_class = LocalitySwinModel
