"""A ViT with optional registers, Gaussian attention bias and PRR. `locality_base.py` defines the last two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import stochastic_depth
from transformers import GradientCheckpointingLayer
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .configuration_locality_vit import LocalityViTConfig
from .locality_base import (
    MIN_EXPONENT,
    NEEDS_PACKAGE,
    BackboneModel,
    ClassificationModel,
    Extensions,
    GaussianBias,
    Grid,
    LocalityAttention,
    LocalityPreTrainedModel,
    OptionalOutputs,
    SegmentationModel,
    at_least_float32,
    prr_pool,
    split_heads,
)

JUMBO_EPS = 1e-5
JOINING_POOLINGS = ("cls_mean", "distilled")  # Their pooled vector is twice as wide as a token.


def bicubic_weights(old: int, new: int, like: Tensor, antialias: bool) -> Tensor:
    """Return the (new, old) matrix of that resizing. Antialiasing widens Keys' kernel with a = -0.5 when it shrinks."""
    if not antialias:
        return F.interpolate(torch.eye(old, device=like.device)[None, None], (new, old), mode="bicubic")[0, 0].to(like)
    targets = torch.arange(new, device=like.device).to(like) + 0.5
    scale = old / torch.ones_like(targets).sum()  # a tensor, so that `new` stays dynamic in an export
    distance = (torch.arange(old, device=like.device) + 0.5 - targets[:, None] * scale).abs() / scale.clamp_min(1)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, far) * (distance < 2)
    return weights / weights.sum(1, keepdim=True)


def resize_position_table(table: Tensor, old: Grid, new: Grid, antialias: bool) -> Tensor:
    """Resize the patch rows of a (1, prefix + patches, width) table bicubically. Prefix rows stay as they are."""
    if not torch.compiler.is_exporting() and old == new:
        return table
    num_prefix = table.shape[1] - old[0] * old[1]
    patches = at_least_float32(table[:, num_prefix:].unflatten(1, old).permute(0, 3, 1, 2))
    # onnxruntime resizes slowly and antialiases differently, and before torch 2.14 MPS cannot train through that.
    if torch.compiler.is_exporting() or (antialias and table.is_mps):
        patches = bicubic_weights(old[0], new[0], patches, antialias) @ patches
        patches = patches @ bicubic_weights(old[1], new[1], patches, antialias).T
    else:
        patches = F.interpolate(patches, size=new, mode="bicubic", align_corners=False, antialias=antialias)
    return torch.cat([table[:, :num_prefix], patches.flatten(2).transpose(1, 2).to(table.dtype)], dim=1)


class LocalityViTEmbeddings(nn.Module):
    """Turns pixels into tokens in the order CLS, registers (arXiv 2309.16588), patches."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        num_registers = config.num_register_tokens
        self.projection = nn.Conv2d(config.num_channels, width, config.patch_size, stride=config.patch_size)
        self.cls_token = nn.Parameter(torch.empty(1, config.num_class_tokens, width)) if config.use_cls_token else None
        self.register_tokens = nn.Parameter(torch.empty(1, num_registers, width)) if num_registers else None
        self.num_prefix_rows = config.num_class_rows + (num_registers if config.register_position_embeddings else 0)
        self.position_embeddings = None
        if config.position_embedding_type == "learned":
            num_rows = self.num_prefix_rows + math.prod(config.grid)
            self.position_embeddings = nn.Parameter(torch.empty(1, num_rows, width))
        self.layernorm = nn.LayerNorm(width, eps=config.layer_norm_eps) if config.use_pre_layernorm else nn.Identity()
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Grid]:
        config = self.config
        shape = pixel_values.shape
        if len(shape) != 4 or shape[1] != config.num_channels or min(shape[2:]) < config.patch_size:
            raise ValueError(f"`pixel_values` must be (batch, {config.num_channels}, >= patch, >= patch); got {shape}.")
        patches = self.projection(pixel_values.to(self.projection.weight.dtype))
        grid = (patches.shape[2], patches.shape[3])
        patches = patches.flatten(2).transpose(1, 2)
        learned: list[Tensor] = [tokens for tokens in (self.cls_token, self.register_tokens) if tokens is not None]
        prefix = torch.cat(learned, dim=1) if learned else None
        if self.position_embeddings is not None:
            table = resize_position_table(self.position_embeddings, config.grid, grid, config.interpolate_antialias)
            if prefix is not None:  # Jumbo tokens have no rows in the table, and registers may have none.
                after = config.num_prefix_tokens - config.num_jumbo_tokens - self.num_prefix_rows
                prefix = prefix + F.pad(table[:, : self.num_prefix_rows], (0, 0, config.num_jumbo_tokens, after))
            patches = patches + table[:, self.num_prefix_rows :]
        tokens = patches if prefix is None else torch.cat([prefix.expand(shape[0], -1, -1), patches], dim=1)
        return self.dropout(self.layernorm(tokens)), grid


class MixedRoPE(nn.Module):
    """RoPE-Mixed (arXiv 2403.13298): rotates each pair of adjacent channels by learned multiples of column and row."""

    def __init__(self, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.empty(2, num_heads, head_dim // 2))

    def initial_frequencies(self) -> Tensor:
        """Point half of a head's pairs in one random direction, and the others at a right angle to it."""
        _, heads, pairs = self.frequencies.shape
        magnitudes = 10.0 ** (-2 * torch.arange(pairs // 2) / pairs)
        directions = 2 * math.pi * torch.rand(heads, 1) + torch.tensor([0, math.pi / 2])
        return (torch.stack([directions.cos(), directions.sin()]).unsqueeze(-1) * magnitudes).flatten(2)

    def forward(self, query: Tensor, key: Tensor, grid: Grid) -> list[Tensor]:
        along_x, along_y = self.frequencies.to(torch.promote_types(query.dtype, torch.float32)).unsqueeze(2)
        patch = torch.arange(grid[0] * grid[1], device=query.device).unsqueeze(1)
        row = patch // grid[1]
        return rotate(query, key, along_x * (patch - row * grid[1]) + along_y * row, pair_axis=-1)


def axial_rope(query: Tensor, key: Tensor, grid: Grid, base: float) -> list[Tensor]:
    """Apply DINOv3's RoPE (arXiv 2508.10104): half of the pairs turn with the row, and half with the column."""
    like: dict[str, Any] = {"device": query.device, "dtype": torch.promote_types(query.dtype, torch.float32)}
    frequencies = 2 * math.pi / base ** (torch.arange(0, query.shape[-1], 4, **like) / query.shape[-1])
    centres = [torch.arange(length, **like) + 0.5 for length in grid]
    rows, columns = torch.meshgrid([2 * axis / (axis[-1] + 0.5) - 1 for axis in centres], indexing="ij")  # -1 to 1
    angles = torch.cat([rows.reshape(-1, 1) * frequencies, columns.reshape(-1, 1) * frequencies], dim=1)
    return rotate(query, key, angles, pair_axis=-2)


def rotate(query: Tensor, key: Tensor, angles: Tensor, pair_axis: int) -> list[Tensor]:
    """Rotate the patches' channel pairs: (2j, 2j + 1) if `pair_axis` is -1, and (j, j + d/2) if it is -2."""
    angles = F.pad(angles, (0, 0, query.shape[2] - angles.shape[-2], 0))
    cos, sin = angles.cos(), angles.sin()
    rotated = []
    for states in (query, key):
        x, y = states.unflatten(-1, (-1, 2) if pair_axis == -1 else (2, -1)).unbind(pair_axis)
        rotated.append(torch.stack([x * cos - y * sin, x * sin + y * cos], pair_axis).flatten(-2).to(states.dtype))
    return rotated


class LocalityViTAttention(LocalityAttention):
    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config, config.hidden_size, config.num_attention_heads, config.qkv_bias)
        norm = nn.LayerNorm if config.use_qk_norm else nn.Identity
        self.q_norm = norm(self.head_dim, eps=config.layer_norm_eps)
        self.k_norm = norm(self.head_dim, eps=config.layer_norm_eps)
        self.rope = MixedRoPE(self.num_heads, self.head_dim) if config.position_embedding_type == "rope" else None
        self.gaussian = None
        if config.use_gaussian_bias:
            self.gaussian = GaussianBias(self.head_dim, self.num_heads, config.grid, config.gaussian_bias_gate)

    def forward(self, tokens: Tensor, grid: Grid, output_attentions: bool = False) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.project(tokens)
        query = self.q_norm(query).to(value.dtype)
        key = self.k_norm(key).to(value.dtype)
        gaussian = None if self.gaussian is None else self.gaussian(query, grid)
        if self.rope is not None:
            query, key = self.rope(query, key, grid)
        elif self.config.position_embedding_type == "axial_rope":
            query, key = axial_rope(query, key, grid, self.config.axial_rope_base)
        output, probabilities = self.attend(query, key, value, gaussian, None, eager=output_attentions)
        return self.o_proj(output.flatten(2)), probabilities


def move_peaks_to_register(activations: Tensor, neurons: list[int], num_prefix: int, count: int = 1) -> Tensor:
    """Apply test-time registers (arXiv 2506.08010): the last `count` get each neuron's peak, and patches get 0."""
    chosen = activations[..., neurons]
    peaks = chosen.gather(1, chosen.abs().argmax(1, keepdim=True)).expand(-1, count, -1)
    moved = torch.cat([chosen[:, : num_prefix - count], peaks, torch.zeros_like(chosen[:, num_prefix:])], dim=1)
    return activations.index_copy(2, torch.tensor(neurons, device=activations.device), moved)


class LocalityViTMLP(nn.Module):
    def __init__(self, config: LocalityViTConfig, width: int, inner_width: int, swiglu: bool = False) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner_width)
        self.gate = nn.Linear(width, inner_width) if swiglu else None
        self.activation = ACT2FN["silu" if swiglu else config.hidden_act]
        self.fc2 = nn.Linear(inner_width, width)
        self.register_neurons: list[int] = []
        self.num_test_time_registers = config.num_test_time_registers
        self.num_prefix = config.num_prefix_tokens - config.num_jumbo_tokens  # Jumbo tokens have their own MLP.

    def forward(self, tokens: Tensor) -> Tensor:
        if self.gate is None:
            inner = self.activation(self.fc1(tokens))
        else:
            inner = self.activation(self.gate(tokens)) * self.fc1(tokens)
        if self.register_neurons:
            inner = move_peaks_to_register(inner, self.register_neurons, self.num_prefix, self.num_test_time_registers)
        return self.fc2(inner)


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(width))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states * self.scale


class LocalityViTLayer(GradientCheckpointingLayer):
    def __init__(self, config: LocalityViTConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        scale = nn.Identity if config.layerscale_value is None else LayerScale
        self.layernorm_before = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.attention = LocalityViTAttention(config)
        self.attention_scale = scale(width)
        self.layernorm_after = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.mlp = LocalityViTMLP(config, width, config.intermediate_size, config.use_swiglu_ffn)
        self.mlp.register_neurons = sorted({unit for block, unit in config.register_neurons or () if block == index})
        self.mlp_scale = scale(width)
        self.num_jumbo = config.num_jumbo_tokens
        if self.num_jumbo:
            self.jumbo_layernorm = nn.LayerNorm(self.num_jumbo * width, eps=JUMBO_EPS)
            self.jumbo_scale = scale(self.num_jumbo * width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.drop_path_rate = config.drop_path_rate * index / max(config.num_hidden_layers - 1, 1)

    def _drop(self, branch: Tensor) -> Tensor:
        return stochastic_depth(self.dropout(branch), self.drop_path_rate, "row", self.training)

    def forward(
        self, tokens: Tensor, grid: Grid, jumbo_mlp: nn.Module | None = None, output_attentions: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        attended, probabilities = self.attention(self.layernorm_before(tokens), grid, output_attentions)
        tokens = tokens + self._drop(self.attention_scale(attended))
        if jumbo_mlp is None:
            branch = self.mlp_scale(self.mlp(self.layernorm_after(tokens)))
        else:  # Jumbo tokens (arXiv 2502.15021) join into one wide vector, whose MLP all blocks share.
            jumbo = tokens[:, : self.num_jumbo]
            wide = self.jumbo_scale(jumbo_mlp(self.jumbo_layernorm(jumbo.flatten(1))))
            others = self.mlp_scale(self.mlp(self.layernorm_after(tokens[:, self.num_jumbo :])))
            branch = torch.cat([wide.view_as(jumbo), others], dim=1)
        tokens = tokens + self._drop(branch)
        return (tokens, probabilities) if output_attentions else tokens


class LocalityViTPooler(LocalityAttention):
    """SigLIP's pooling head (arXiv 2303.15343): one learned query attends to every token, registers included."""

    def __init__(self, config: LocalityViTConfig) -> None:
        width = config.hidden_size
        super().__init__(config, width, config.num_attention_heads, qkv_bias=True)
        self.probe = nn.Parameter(torch.empty(1, 1, width))
        self.layernorm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.fc1 = nn.Linear(width, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, width)

    def probabilities(self, tokens: Tensor) -> Tensor:
        query = split_heads(self.q_proj(self.probe), self.num_heads)
        return (query * self.scaling * split_heads(self.k_proj(tokens), self.num_heads)).sum(-1).softmax(-1)

    def forward(self, tokens: Tensor) -> Tensor:
        attended = self.probabilities(tokens).unsqueeze(2) @ split_heads(self.v_proj(tokens), self.num_heads)
        pooled = self.o_proj(attended.flatten(1))
        return pooled + self.fc2(self.activation(self.fc1(self.layernorm(pooled))))


def read_out(blocks: Sequence[Tensor], smoothing: float) -> Tensor:
    """Average (batch, rows, columns, width) tokens over `blocks`, and blur them with a Gaussian of that deviation."""
    patches = sum(blocks[1:], blocks[0]) / len(blocks)
    if not smoothing:
        return patches
    weights = []
    for length in patches.shape[1:3]:
        places = torch.arange(length, device=patches.device, dtype=torch.float32)
        exponents = -0.5 * ((places[:, None] - places) / smoothing) ** 2
        weights.append(exponents.clamp_min(MIN_EXPONENT).softmax(1).to(patches.dtype))
    return weights[1] @ (weights[0] @ patches.flatten(2)).view_as(patches)


@dataclass
class ProjectedOutput(BaseModelOutputWithPooling):
    image_embeds: Tensor | None = None

    def to_tuple(self) -> tuple[Any, ...]:  # unpacks like the output of an encoder without a projection
        return tuple(value for name, value in self.items() if name != "image_embeds")


class LocalityViTPreTrainedModel(LocalityPreTrainedModel):
    config: LocalityViTConfig
    base_model_prefix = "vit"
    _no_split_modules = ["LocalityViTLayer"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LocalityViTEmbeddings | LocalityViTPooler):
            for parameter in module.parameters(recurse=False):
                init.trunc_normal_(parameter, std=self.config.initializer_range)
        elif isinstance(module, GaussianBias) and module.gate is not None:
            init.zeros_(module.gate)
        elif isinstance(module, LayerScale):
            init.constant_(module.scale, self.config.layerscale_value)
        elif isinstance(module, MixedRoPE):
            init.copy_(module.frequencies, module.initial_frequencies())


class LocalityViTModel(LocalityViTPreTrainedModel):
    """The encoder, for any height and width. `last_hidden_state` is after the final LayerNorm and before PRR."""

    _auto_class = "AutoModel"

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        jumbo_width = config.num_jumbo_tokens * width
        self.stride = config.patch_size
        self.stage_widths = [width] * (config.num_hidden_layers + 1)
        self.pooled_width = 2 * width if config.pooling in JOINING_POOLINGS else jumbo_width or width
        self.embeddings = LocalityViTEmbeddings(config)
        self.layers = nn.ModuleList(LocalityViTLayer(config, index) for index in range(config.num_hidden_layers))
        self.jumbo_mlp = LocalityViTMLP(config, jumbo_width, 4 * jumbo_width) if jumbo_width else None
        self.jumbo_layernorm = nn.LayerNorm(jumbo_width, eps=JUMBO_EPS) if jumbo_width else None
        self.layernorm = nn.LayerNorm(width, eps=JUMBO_EPS if jumbo_width else config.layer_norm_eps)
        self.pooler = LocalityViTPooler(config) if config.pooling == "attention" else None
        self.visual_projection = None
        if config.projection_dim:
            self.visual_projection = nn.Linear(self.pooled_width, config.projection_dim, bias=False)
        self.post_init()
        if config.mimetic_init and self.device.type != "meta":  # A model that is being loaded is on `meta`.
            if Extensions.initialize_mimetic is None:
                raise ValueError(f"`mimetic_init` {NEEDS_PACKAGE}")
            Extensions.initialize_mimetic(self)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.projection

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        optional = OptionalOutputs(self.config, kwargs)
        tokens, grid = self.embeddings(pixel_values)
        optional.add_stage(tokens)
        for layer in self.layers:
            tokens = layer(tokens, grid, self.jumbo_mlp, optional.wants_attentions)
            if optional.wants_attentions:
                tokens, probabilities = tokens
                optional.attentions.append(probabilities)
            optional.add_stage(tokens)
        if self.config.normalize_after_pooling:
            pooled = self.layernorm(self.pool(tokens))
        else:
            tokens = self.normalize(tokens)
            pooled = self.pool(tokens)
        if self.visual_projection is None:
            return BaseModelOutputWithPooling(tokens, pooled, **optional.fields(tokens))
        return ProjectedOutput(tokens, pooled, image_embeds=self.visual_projection(pooled), **optional.fields(tokens))

    def normalize(self, tokens: Tensor) -> Tensor:
        if self.jumbo_layernorm is None:
            return self.layernorm(tokens)
        jumbo, others = tokens.tensor_split([self.config.num_jumbo_tokens], dim=1)
        return torch.cat([self.jumbo_layernorm(jumbo.flatten(1)).view_as(jumbo), self.layernorm(others)], dim=1)

    def pool(self, tokens: Tensor) -> Tensor:
        config = self.config
        if self.pooler is not None:
            return self.pooler(tokens)
        if config.pooling == "cls":
            return tokens[:, : config.num_class_tokens].flatten(1)
        if config.pooling == "prr":
            return prr_pool(tokens, config.num_attention_heads, config.num_class_tokens).flatten(1)
        if config.pooling == "distilled":
            return tokens[:, :2].flatten(1)
        mean = tokens[:, config.num_prefix_tokens :].mean(1)
        return mean if config.pooling == "mean" else torch.cat([tokens[:, 0], mean], dim=1)

    def feature_maps(self, outputs: Any, shape: Sequence[int], stages: Sequence[int], normalize: bool) -> list[Tensor]:
        """Return each stage's patches as (batch, width, rows, columns). The readout replaces the last stage."""
        config = self.config

        def patches(stage: int, normalize: bool) -> Tensor:
            tokens = outputs.hidden_states[stage][:, config.num_prefix_tokens :]
            tokens = self.layernorm(tokens) if normalize else tokens
            return tokens.unflatten(1, (shape[-2] // self.stride, shape[-1] // self.stride))

        maps = []
        for stage in stages:
            if config.has_readout and stage in (-1, config.num_hidden_layers):
                maps.append(read_out([patches(block, True) for block in config.blocks_read], config.readout_smoothing))
            else:
                maps.append(patches(stage, normalize))
        return [stage.permute(0, 3, 1, 2) for stage in maps]


class LocalityViTForImageClassification(ClassificationModel, LocalityViTPreTrainedModel):
    encoder_class = LocalityViTModel


class LocalityViTForSemanticSegmentation(SegmentationModel, LocalityViTPreTrainedModel):
    encoder_class = LocalityViTModel


class LocalityViTBackbone(BackboneModel, LocalityViTPreTrainedModel):
    encoder_class = LocalityViTModel
