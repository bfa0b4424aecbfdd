# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The config of the locality Swin."""

from collections.abc import Sequence

from huggingface_hub.dataclasses import strict

from .configuration_base import LocalityConfig, as_pair


@strict
class LocalitySwinConfig(LocalityConfig):
    """Swin with optional locality. The defaults make a plain Swin-Tiny, and shared fields mean what SwinConfig's do.

    Args:
        image_size: The size that the model is built for. A stage whose grid at this size is no larger than the window
            gets a window of that grid's size and no shift, whatever the input's size.
        use_gaussian_bias: Add LocAt's learned Gaussian, on window coordinates, to every window's attention logits.
        gaussian_bias_blocks: The blocks, counted from 1 through all stages, that get the bias. The default is all.
        pooling: `"mean"`, or `"prr"` over all last-stage tokens and then the mean.
    """

    model_type = "locality_swin"
    auto_classes = {
        "AutoModel": "LocalitySwinModel",
        "AutoModelForImageClassification": "LocalitySwinForImageClassification",
        "AutoModelForSemanticSegmentation": "LocalitySwinForSemanticSegmentation",
        "AutoBackbone": "LocalitySwinBackbone",
    }
    choices = {"pooling": ("mean", "prr")}
    # Swin has no class token, registers, readout or position table.
    num_class_tokens = 0
    num_prefix_tokens = 0
    blocks_read = ()
    use_absolute_embeddings = False

    image_size: int | list[int] | tuple[int, int] = 224
    patch_size: int = 4
    num_channels: int = 3
    embed_dim: int = 96
    depths: list[int] | tuple[int, ...] = (2, 2, 6, 2)
    num_heads: list[int] | tuple[int, ...] = (3, 6, 12, 24)
    window_size: int = 7
    mlp_ratio: float | int = 4.0
    qkv_bias: bool = True
    hidden_act: str = "gelu"
    hidden_dropout_prob: float | int = 0.0
    attention_probs_dropout_prob: float | int = 0.0
    drop_path_rate: float | int = 0.1
    initializer_range: float | int = 0.02
    layer_norm_eps: float | int = 1e-5

    use_gaussian_bias: bool = False
    gaussian_bias_blocks: list[int] | None = None
    pooling: str = "mean"
    gaussian_bias_gate: bool = False
    gaussian_bias_gate_scale: float | int | None = None
    segmentation_head: str = "linear"
    semantic_loss_ignore_index: int = 255
    base_model_name: str | None = None
    format_version: int = 1

    @property
    def num_blocks(self) -> int:
        return sum(self.depths)

    @property
    def num_hidden_layers(self) -> int:
        """The number of stages, as in SwinConfig."""
        return len(self.depths)

    @property
    def hidden_size(self) -> int:
        return self.embed_dim * 2 ** (len(self.depths) - 1)

    def stage_grid(self, stage: int, size: Sequence[int] | None = None) -> tuple[int, int]:
        """Return the grid of a stage, counted from 0, for an input of `size` or else of `image_size`."""
        height, width = as_pair(self.image_size if size is None else size)
        stride = self.patch_size * 2**stage
        return (height + stride - 1) // stride, (width + stride - 1) // stride

    def _check_architecture(self) -> None:
        self._require_at_least(1, "embed_dim", "window_size")
        if len(self.depths) != len(self.num_heads) or min((*self.depths, *self.num_heads), default=0) < 1:
            raise ValueError("`depths` and `num_heads` must each list one positive number per stage.")
        for stage, heads in enumerate(self.num_heads):
            if self.embed_dim * 2**stage % heads:
                raise ValueError(f"`num_heads` ({self.num_heads}) must divide each stage's `embed_dim` * 2^stage.")
        if self.mlp_ratio * self.embed_dim < 1:
            raise ValueError(f"`mlp_ratio` is too small; got {self.mlp_ratio}.")
