"""The config of the locality ViT."""

from typing import Any

from huggingface_hub.dataclasses import strict

from .locality_base import NEWEST_FORMAT, Grid, LocalityConfig, as_pair


@strict
class LocalityViTConfig(LocalityConfig):
    """A ViT with optional locality. The defaults make a plain ViT-Base, and shared fields mean what ViTConfig's do.

    Args:
        use_gaussian_bias: Add LocAt's learned Gaussian to the attention logits of every block.
        pooling: `"cls"`; `"mean"` of the patches; `"prr"`, read at CLS; `"cls_mean"`, the first two joined;
            `"attention"`, SigLIP's head; or `"distilled"`, CLS joined with the first register, as in DeiT.
        num_register_tokens: How many learned tokens follow CLS. Dense outputs leave them out.
        position_embedding_type: `"learned"`, `"rope"` (RoPE-Mixed), `"axial_rope"` (DINOv3's) or `"none"`.
        num_jumbo_tokens: Replace CLS by this many tokens that share one wide MLP. The pooled vector joins them.
        mimetic_init: Initialise attention to be local, with mimetic weights and sine-cosine positions.
        readout_blocks: The blocks, counted from 1, whose patch tokens dense tasks average. The default is the last.
        readout_smoothing: The standard deviation, in patches, of a Gaussian blur of that average.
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
    register_neurons: list[list[int]] | None = None  # the (block, neuron) pairs that feed test-time registers
    num_test_time_registers: int = 1  # how many of the last registers those neurons feed
    segmentation_head: str = "linear"
    semantic_loss_ignore_index: int = 255  # The segmentation loss skips this mask value, and also -100.
    format_version: int = 1

    @property
    def grid(self) -> Grid:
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

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if self.has_readout or self.num_test_time_registers > 1 or self.use_qk_norm or self.normalize_after_pooling:
            fields["format_version"] = NEWEST_FORMAT  # A reader of format 1 would ignore these options.
        return fields
