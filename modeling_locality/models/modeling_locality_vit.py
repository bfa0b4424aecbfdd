# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The ViT (arXiv 2010.11929), with optional registers, Gaussian attention bias and PRR.

Those three are defined in `registers.py`, `gaussian_bias.py` and `prr.py`. This file puts them together.
"""

import math
from collections.abc import Callable, Sequence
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

from .attention import LocalityAttention, bias_of_block, split_heads
from .configuration_locality_vit import LocalityViTConfig
from .gaussian_bias import GaussianBias, Grid
from .heads import read_out
from .mimetic import initialize_mimetic
from .modeling_base import LocalityPreTrainedModel, OptionalOutputs
from .modeling_tasks import BackboneModel, ClassificationModel, SegmentationModel
from .positions import MixedRoPE, axial_rope, resize_position_table
from .prr import prr_pool
from .registers import make_registers, move_peaks_to_register, prefix_tokens

JUMBO_EPS = 1e-5
JOINING_POOLINGS = ("cls_mean", "distilled")  # Their pooled vector is twice as wide as a token.


class LocalityViTEmbeddings(nn.Module):
    """Turns (batch, channels, height, width) pixels into (batch, tokens, width): CLS, registers, and then patches."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        num_registers = config.num_register_tokens
        self.projection = nn.Conv2d(config.num_channels, width, config.patch_size, stride=config.patch_size)
        self.cls_token = nn.Parameter(torch.empty(1, config.num_class_tokens, width)) if config.use_cls_token else None
        self.register_tokens = make_registers(num_registers, width)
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
        prefix = prefix_tokens(self.cls_token, self.register_tokens)
        if self.position_embeddings is not None:
            table = resize_position_table(self.position_embeddings, config.grid, grid, config.interpolate_antialias)
            if prefix is not None:  # Jumbo tokens have no rows in the table, and registers may have none.
                after = config.num_prefix_tokens - config.num_jumbo_tokens - self.num_prefix_rows
                prefix = prefix + F.pad(table[:, : self.num_prefix_rows], (0, 0, config.num_jumbo_tokens, after))
            patches = patches + table[:, self.num_prefix_rows :]
        tokens = patches if prefix is None else torch.cat([prefix.expand(shape[0], -1, -1), patches], dim=1)
        return self.dropout(self.layernorm(tokens)), grid


class LocalityViTAttention(LocalityAttention):
    """A block's self-attention over (batch, tokens, width), with its Gaussian bias and RoPE if it has them."""

    def __init__(self, config: LocalityViTConfig, index: int) -> None:
        super().__init__(config, config.hidden_size, config.num_attention_heads, config.qkv_bias)
        norm = nn.LayerNorm if config.use_qk_norm else nn.Identity
        self.q_norm = norm(self.head_dim, eps=config.layer_norm_eps)
        self.k_norm = norm(self.head_dim, eps=config.layer_norm_eps)
        self.rope = MixedRoPE(self.num_heads, self.head_dim) if config.position_embedding_type == "rope" else None
        self.gaussian = bias_of_block(config, index + 1, config.hidden_size, self.num_heads, config.grid)

    def forward(self, tokens: Tensor, grid: Grid, output_attentions: bool = False) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.project(tokens)
        query = self.q_norm(query).to(value.dtype)
        key = self.k_norm(key).to(value.dtype)
        gaussian = None if self.gaussian is None else self.gaussian(query, grid)
        if self.rope is not None:
            query, key = self.rope(query, key, grid)
        elif self.config.position_embedding_type == "axial_rope":
            query, key = axial_rope(query, key, grid, self.config.axial_rope_base)
        return self.attend(query, key, value, gaussian, None, eager=output_attentions)


class LocalityViTMLP(nn.Module):
    """A block's MLP or SwiGLU (arXiv 2002.05202) over (batch, tokens, width). It also feeds test-time registers."""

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
    """Multiplies each channel of (batch, tokens, width) by a learned factor (arXiv 2103.17239)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(width))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states * self.scale


class LocalityViTLayer(GradientCheckpointingLayer):
    """One pre-norm block over (batch, tokens, width): attention and then an MLP, each added to its input."""

    def __init__(self, config: LocalityViTConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        scale = nn.Identity if config.layerscale_value is None else LayerScale
        self.layernorm_before = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.attention = LocalityViTAttention(config, index)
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
        self, tokens: Tensor, grid: Grid, jumbo_mlp: Callable | None = None, output_attentions: bool = False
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
    """SigLIP's pooling head (arXiv 2303.15343): one learned query turns (batch, tokens, width) into (batch, width)."""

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


@dataclass
class ProjectedOutput(BaseModelOutputWithPooling):
    """The encoder's output, with CLIP's (batch, projection_dim) `image_embeds` (arXiv 2103.00020)."""

    image_embeds: Tensor | None = None

    def to_tuple(self) -> tuple[Any, ...]:  # unpacks like the output of an encoder without a projection
        return tuple(value for name, value in self.items() if name != "image_embeds")


class LocalityViTPreTrainedModel(LocalityPreTrainedModel):
    """The base of the ViT and of its task models, which initialises their weights."""

    config: LocalityViTConfig
    base_model_prefix = "vit"
    _no_split_modules = ["LocalityViTLayer"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LocalityViTEmbeddings | LocalityViTPooler):
            for parameter in module.parameters(recurse=False):
                init.trunc_normal_(parameter, std=self.config.initializer_range)
        elif isinstance(module, LayerScale):
            init.constant_(module.scale, self.config.layerscale_value)
        elif isinstance(module, MixedRoPE):
            init.copy_(module.frequencies, module.initial_frequencies())


class LocalityViTModel(LocalityViTPreTrainedModel):
    """The encoder, for (batch, channels, height, width) images of any size.

    `last_hidden_state` is (batch, tokens, width), after the final LayerNorm and before PRR. Its tokens are CLS, the
    registers, and then the patches row by row. `pooler_output` is what a classifier reads, as `config.pooling` says.
    """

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
            positions = self.embeddings.position_embeddings
            assert positions is not None
            initialize_mimetic(self.layers, self.embeddings.projection, positions, config.grid)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.projection

    @torch.no_grad()
    def set_image_size(self, image_size: int | list[int]) -> None:
        """Rebuild the model for another size. That resizes the position table, and sets the Gaussians' grid."""
        config = self.config
        old_grid = config.grid
        config.image_size = image_size
        config.validate()
        table = self.embeddings.position_embeddings
        if table is not None:
            resized = resize_position_table(table, old_grid, config.grid, config.interpolate_antialias)
            self.embeddings.position_embeddings = nn.Parameter(resized)
        for module in self.modules():
            if isinstance(module, GaussianBias):
                module.grid = config.grid

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        optional = OptionalOutputs(self.config, kwargs)
        tokens, grid = self.embeddings(pixel_values)
        optional.add_stage(tokens)
        jumbo_mlp = self.jumbo_mlp and self.jumbo_mlp.__call__  # Offloading would move a module that is an argument.
        for layer in self.layers:
            tokens = layer(tokens, grid, jumbo_mlp, optional.wants_attentions)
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
        """Apply the final LayerNorm. Jumbo tokens have one of their own."""
        if self.jumbo_layernorm is None:
            return self.layernorm(tokens)
        jumbo, others = tokens.tensor_split([self.config.num_jumbo_tokens], dim=1)
        return torch.cat([self.jumbo_layernorm(jumbo.flatten(1)).view_as(jumbo), self.layernorm(others)], dim=1)

    def pool(self, tokens: Tensor) -> Tensor:
        """Turn (batch, tokens, width) into the (batch, pooled_width) vectors that a classifier reads."""
        config = self.config
        if self.pooler is not None:
            return self.pooler(tokens)
        if config.pooling == "cls":
            return tokens[:, : config.num_class_tokens].flatten(1)
        if config.pooling == "prr":
            return prr_pool(tokens, config.num_attention_heads, config.num_class_tokens)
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
    """The ViT with a classifier, which gives (batch, classes) logits and trains on class ids or soft targets."""

    encoder_class = LocalityViTModel


class LocalityViTForSemanticSegmentation(SegmentationModel, LocalityViTPreTrainedModel):
    """The ViT with a segmentation head, which gives (batch, classes, height, width) logits."""

    encoder_class = LocalityViTModel


class LocalityViTBackbone(BackboneModel, LocalityViTPreTrainedModel):
    """The ViT as a backbone, which gives (batch, width, rows, columns) feature maps."""

    encoder_class = LocalityViTModel
