# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The config of the locality ViT."""

import math

from huggingface_hub.dataclasses import strict

from .configuration_base import LocalityConfig, as_pair


@strict
class LocalityViTConfig(LocalityConfig):
    """A ViT with optional locality. The defaults make a plain ViT-Base, and shared fields mean what ViTConfig's do.

    Args:
        use_gaussian_bias: Add LocAt's learned Gaussian to the attention logits.
        gaussian_bias_blocks: The blocks, counted from 1, that get the bias. The default is all.
        pooling: `"cls"`; `"mean"` of the patches; `"prr"`, read at CLS; `"cls_mean"`, the first two joined;
            `"attention"`, SigLIP's head; or `"distilled"`, CLS joined with the first register, as in DeiT.
        num_register_tokens: How many learned tokens follow CLS. Dense outputs leave them out.
        position_embedding_type: `"learned"`, `"rope"` (RoPE-Mixed), `"axial_rope"` (DINOv3's) or `"none"`.
        num_jumbo_tokens: Replace CLS by this many tokens that share one wide MLP. The pooled vector joins them.
        mimetic_init: Initialise attention to be local, with mimetic weights and sine-cosine positions.
        readout_blocks: The blocks, counted from 1, whose patch tokens dense tasks average. The default is the last.
        readout_smoothing: The standard deviation, in patches, of a Gaussian blur of that average.
        classification_head: `"linear"`, or `"patch"`, which also reads the patches and returns `heatmaps`.
        segmentation_head: `"linear"`, `"mlp"`, `"multiscale"` or `"guided"`.
    """

    model_type = "locality_vit"
    auto_classes = {
        "AutoModel": "LocalityViTModel",
        "AutoModelForImageClassification": "LocalityViTForImageClassification",
        "AutoModelForSemanticSegmentation": "LocalityViTForSemanticSegmentation",
        "AutoBackbone": "LocalityViTBackbone",
    }
    choices = {
        "pooling": ("cls", "mean", "prr", "cls_mean", "attention", "distilled"),
        "classification_head": ("linear", "patch"),
        "position_embedding_type": ("learned", "rope", "axial_rope", "none"),
    }

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float | int = 0.0
    attention_probs_dropout_prob: float | int = 0.0
    initializer_range: float | int = 0.02
    layer_norm_eps: float | int = 1e-6
    image_size: int | list[int] | tuple[int, int] = 224  # what the model is built for; it runs at any size
    patch_size: int = 16
    num_channels: int = 3
    qkv_bias: bool = True

    use_gaussian_bias: bool = False
    gaussian_bias_blocks: list[int] | None = None
    pooling: str = "cls"
    num_register_tokens: int = 0
    position_embedding_type: str = "learned"
    num_jumbo_tokens: int = 0
    drop_path_rate: float | int = 0.0  # stochastic depth, which rises from 0 in the first block to this in the last
    mimetic_init: bool = False
    readout_blocks: list[int] | None = None
    readout_smoothing: float | int = 0.0

    layerscale_value: float | int | None = None  # LayerScale's starting value, or None for no LayerScale
    use_swiglu_ffn: bool = False  # Use a SwiGLU MLP of width `intermediate_size`.
    use_pre_layernorm: bool = False  # Normalise the embeddings before the first block, as CLIP does.
    use_cls_token: bool = True
    use_qk_norm: bool = False  # Pass each head's queries and keys through a LayerNorm.
    normalize_after_pooling: bool = False  # Apply the final LayerNorm to the pooled vector, as timm's `fc_norm` does.
    projection_dim: int | None = None  # Also return `image_embeds`, CLIP's projection of the pooled vector.
    axial_rope_base: float | int = 100.0  # about the ratio of the highest frequency to the lowest
    interpolate_antialias: bool = False  # Antialias when resizing the position table, as timm does.
    register_position_embeddings: bool = False  # Give the registers rows in the position table, as timm does.
    gaussian_bias_gate: bool = False  # Scale each head's Gaussian by a gate that starts at 0, for pretrained models.
    gaussian_bias_gate_scale: float | int | None = None  # how fast that gate opens; see `GaussianBias`
    register_neurons: list[list[int]] | None = None  # the (block, neuron) pairs that feed test-time registers
    num_test_time_registers: int = 1  # how many of the last registers those neurons feed
    classification_head: str = "linear"
    segmentation_head: str = "linear"
    semantic_loss_ignore_index: int = 255  # The segmentation loss skips this mask value, and also -100.
    base_model_name: str | None = None  # the Hub id that `convert` read, for the model card
    format_version: int = 1

    @property
    def num_blocks(self) -> int:
        return self.num_hidden_layers

    @property
    def grid(self) -> tuple[int, int]:
        height, width = as_pair(self.image_size)
        return height // self.patch_size, width // self.patch_size

    @property
    def num_class_tokens(self) -> int:
        return self.num_jumbo_tokens or int(self.use_cls_token)

    @property
    def num_class_rows(self) -> int:  # in the position table
        return 0 if self.num_jumbo_tokens else self.num_class_tokens

    @property
    def num_prefix_tokens(self) -> int:  # all that come before the patches
        return self.num_class_tokens + self.num_register_tokens

    @property
    def blocks_read(self) -> list[int]:
        return self.readout_blocks or [self.num_hidden_layers]

    @property
    def has_readout(self) -> bool:
        return self.blocks_read != [self.num_hidden_layers] or self.readout_smoothing > 0

    def needed_format(self) -> int:
        if self.classification_head == "patch":
            return 3
        if self.has_readout or self.num_test_time_registers > 1 or self.use_qk_norm or self.normalize_after_pooling:
            return max(2, super().needed_format())
        return super().needed_format()

    def _check_architecture(self) -> None:
        self._check_sizes_and_positions()
        self._check_pooling()
        self._check_readout_and_registers()

    def _check_sizes_and_positions(self) -> None:
        self._require_at_least(1, "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
        self._require_at_least(0, "num_register_tokens", "num_jumbo_tokens")
        width = self.hidden_size
        heads = self.num_attention_heads
        positions = self.position_embedding_type
        if width % heads:
            raise ValueError(f"`hidden_size` ({width}) must be a multiple of `num_attention_heads` ({heads}).")
        if positions in ("rope", "axial_rope") and width % (4 * heads):
            raise ValueError(f"`position_embedding_type='{positions}'` needs a head width that is a multiple of 4.")
        if self.register_position_embeddings and positions != "learned":
            raise ValueError("`register_position_embeddings` needs `position_embedding_type='learned'`.")
        if self.mimetic_init and (positions != "learned" or width % 4):
            raise ValueError("`mimetic_init` needs a learned position table, and a width that is a multiple of 4.")

    def _check_pooling(self) -> None:
        pooling = self.pooling
        if self.num_jumbo_tokens and pooling not in ("cls", "prr"):
            raise ValueError("`num_jumbo_tokens` needs `pooling` to be cls or prr, which read the Jumbo token.")
        if not self.use_cls_token and pooling not in ("mean", "attention"):
            raise ValueError(f"Without a class token, `pooling` must be mean or attention; got {pooling!r}.")
        if pooling == "distilled" and not self.num_register_tokens:
            raise ValueError("`pooling='distilled'` reads the first register, so it needs `num_register_tokens`.")
        if self.normalize_after_pooling and (self.num_jumbo_tokens or pooling in ("cls_mean", "distilled")):
            raise ValueError("`normalize_after_pooling` needs a pooled vector that is as wide as one token.")
        if self.projection_dim is not None:
            self._require_at_least(1, "projection_dim")

    def _check_readout_and_registers(self) -> None:
        depth = self.num_hidden_layers
        self._require_blocks("readout_blocks")
        if not 0 <= self.readout_smoothing < math.inf:
            raise ValueError(f"`readout_smoothing` must be a number of at least 0; got {self.readout_smoothing}.")
        self._require_at_least(1, "num_test_time_registers")
        if self.register_neurons and self.num_register_tokens < self.num_test_time_registers:
            raise ValueError("`register_neurons` needs a register token for each of `num_test_time_registers`.")
        for pair in self.register_neurons or ():
            if len(pair) != 2 or not (0 <= pair[0] < depth and 0 <= pair[1] < self.intermediate_size):
                raise ValueError(f"`register_neurons` holds {pair}, which is not a (block, neuron) of this model.")
