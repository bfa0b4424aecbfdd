"""The config of the one ViT."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from huggingface_hub.dataclasses import strict
from transformers.activations import ACT2CLS

from .configuration_base import FORMAT_VERSION, NEWEST_FORMAT, LocalityConfig, as_pair

if TYPE_CHECKING:  # from a local folder, older transformers copies only the files that this one names
    from .requirements import MIN_TRANSFORMERS  # noqa: F401


@strict
class LocalityViTConfig(LocalityConfig):
    """A ViT with optional locality. The defaults make a plain ViT-Base, and shared fields mean what ViTConfig's do.

    Args:
        image_size: The size that the model is built for, as one number or (height, width). It runs at any other.
        use_gaussian_bias: Add LocAt's learned Gaussian to the attention logits of every block.
        pooling: `"cls"`; `"mean"` of the patches; `"prr"`, LocAt's parameter-free attention read at CLS;
            `"cls_mean"`, the first two joined; `"attention"`, SigLIP's head; or `"distilled"`, CLS joined with the
            first register, which is DeiT's distillation token.
        readout_blocks: The blocks, counted from 1, whose normalised patch tokens are averaged for dense tasks. By
            default the last alone.
        readout_smoothing: The standard deviation, in patches, of a Gaussian average of those over the grid.
        num_register_tokens: Learned tokens after CLS, left out of every dense output.
        position_embedding_type: `"learned"`, `"rope"` (mixed 2-D RoPE), `"axial_rope"` (DINOv3's) or `"none"`.
        num_jumbo_tokens: Replace CLS by this many tokens that share one wide MLP. The pooled vector joins them.
        drop_path_rate: Stochastic depth of the last block. It rises linearly from 0 at the first.
        mimetic_init: From scratch, start attention local: mimetic weights, and sines and cosines as positions.
        layerscale_value: The starting value of LayerScale, or None for no LayerScale.
        use_swiglu_ffn: Use a SwiGLU MLP of width `intermediate_size`.
        use_pre_layernorm: Normalise the embeddings before the first block, as CLIP does.
        use_cls_token: Without one, `pooling` is mean or attention.
        use_qk_norm: Pass each head's queries and keys through a LayerNorm.
        normalize_after_pooling: Apply the final LayerNorm to the pooled vector instead, as timm's `fc_norm` does.
        projection_dim: Also return `image_embeds`, CLIP's projection of the pooled vector to this width.
        axial_rope_base: The ratio of the highest frequency of `"axial_rope"` to about its lowest.
        interpolate_antialias: Antialias when resizing the position table, as timm does.
        register_position_embeddings: Give the registers rows in the position table, as timm does.
        gaussian_bias_gate: Scale the Gaussian by a learned gate per head that starts at 0.
        register_neurons: (block, neuron) pairs whose peak activation moves to the last register tokens.
        num_test_time_registers: How many registers each get that activation.
        segmentation_head: `"linear"`, `"mlp"`, `"multiscale"` or `"guided"`.
        semantic_loss_ignore_index: The mask value that the segmentation loss skips, besides -100.
        out_indices: The stages that the backbone returns; 0 is the embedding.
    """

    model_type = "locality_vit"
    auto_classes = {
        "AutoModel": "LocalityViTModel",
        "AutoModelForImageClassification": "LocalityViTForImageClassification",
        "AutoModelForSemanticSegmentation": "LocalityViTForSemanticSegmentation",
        "AutoBackbone": "LocalityViTBackbone",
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
    image_size: int | list[int] | tuple[int, int] = 224
    patch_size: int = 16
    num_channels: int = 3
    qkv_bias: bool = True

    use_gaussian_bias: bool = False
    pooling: str = "cls"
    num_register_tokens: int = 0
    position_embedding_type: str = "learned"
    num_jumbo_tokens: int = 0
    drop_path_rate: float | int = 0.0
    mimetic_init: bool = False
    readout_blocks: list[int] | None = None
    readout_smoothing: float | int = 0.0

    layerscale_value: float | int | None = None
    use_swiglu_ffn: bool = False
    use_pre_layernorm: bool = False
    use_cls_token: bool = True
    use_qk_norm: bool = False
    normalize_after_pooling: bool = False
    projection_dim: int | None = None
    axial_rope_base: float | int = 100.0
    interpolate_antialias: bool = False
    register_position_embeddings: bool = False
    gaussian_bias_gate: bool = False
    register_neurons: list[list[int]] | None = None
    num_test_time_registers: int = 1
    segmentation_head: str = "linear"
    semantic_loss_ignore_index: int = 255
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._finish(self.num_hidden_layers, kwargs)

    @property
    def grid(self) -> tuple[int, int]:
        """The (rows, columns) of patches that the model is built for."""
        height, width = as_pair(self.image_size)
        return height // self.patch_size, width // self.patch_size

    @property
    def num_class_tokens(self) -> int:
        return self.num_jumbo_tokens or int(self.use_cls_token)

    @property
    def num_class_rows(self) -> int:
        """How many rows of the position table belong to CLS. Jumbo tokens have none."""
        return 0 if self.num_jumbo_tokens else self.num_class_tokens

    @property
    def blocks_read(self) -> list[int]:
        return self.readout_blocks or [self.num_hidden_layers]

    @property
    def has_readout(self) -> bool:
        """Whether dense tasks get something other than the last block as it is."""
        return self.blocks_read != [self.num_hidden_layers] or self.readout_smoothing > 0

    def stages_behind(self, indices: Sequence[int]) -> list[int]:
        return [*indices, *self.blocks_read]

    @property
    def num_prefix_tokens(self) -> int:
        """How many tokens come before the patches."""
        return self.num_class_tokens + self.num_register_tokens

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if self.has_readout or self.num_test_time_registers > 1 or self.use_qk_norm or self.normalize_after_pooling:
            fields["format_version"] = NEWEST_FORMAT
        return fields

    def validate_options(self) -> None:
        self._check_shared_fields()
        self._require_at_least(1, "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
        self._require_at_least(0, "num_register_tokens", "num_jumbo_tokens")
        self._require_choice("pooling", ("cls", "mean", "prr", "cls_mean", "attention", "distilled"))
        self._require_choice("position_embedding_type", ("learned", "rope", "axial_rope", "none"))
        self._require_choice("hidden_act", list(ACT2CLS))
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"`hidden_size` ({self.hidden_size}) must be a multiple of `num_attention_heads` "
                f"({self.num_attention_heads})."
            )

    def validate_combinations(self) -> None:
        positions = self.position_embedding_type
        if positions in ("rope", "axial_rope") and self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError(f"`position_embedding_type='{positions}'` needs a head width that is a multiple of 4.")
        if self.register_position_embeddings and self.position_embedding_type != "learned":
            raise ValueError("`register_position_embeddings` needs `position_embedding_type='learned'`.")
        if self.mimetic_init and (self.position_embedding_type != "learned" or self.hidden_size % 4):
            raise ValueError("`mimetic_init` needs a learned position table, and a width that is a multiple of 4.")
        if self.num_jumbo_tokens and self.pooling not in ("cls", "prr"):
            raise ValueError("`num_jumbo_tokens` needs `pooling` to be cls or prr, which read the Jumbo token.")

    def validate_pooling(self) -> None:
        if not self.use_cls_token and self.pooling not in ("mean", "attention"):
            raise ValueError(f"Without a class token, `pooling` must be mean or attention; got {self.pooling!r}.")
        if self.pooling == "distilled" and not self.num_register_tokens:
            raise ValueError("`pooling='distilled'` reads the first register, so it needs `num_register_tokens`.")
        if self.normalize_after_pooling and (self.num_jumbo_tokens or self.pooling in ("cls_mean", "distilled")):
            raise ValueError("`normalize_after_pooling` needs a pooled vector that is as wide as one token.")
        if self.projection_dim is not None:
            self._require_at_least(1, "projection_dim")

    def validate_readout(self) -> None:
        blocks, depth = self.readout_blocks, self.num_hidden_layers
        are_distinct = len(set(self.blocks_read)) == len(self.blocks_read)
        are_in_range = all(1 <= block <= depth for block in self.blocks_read)
        if blocks == [] or not are_distinct or not are_in_range:
            raise ValueError(f"`readout_blocks` must list different blocks from 1 to {depth}; got {blocks}.")
        if not 0 <= self.readout_smoothing < float("inf"):
            raise ValueError(f"`readout_smoothing` must be a number of at least 0; got {self.readout_smoothing}.")

    def validate_register_neurons(self) -> None:
        self._require_at_least(1, "num_test_time_registers")
        if self.register_neurons and self.num_register_tokens < self.num_test_time_registers:
            raise ValueError("`register_neurons` needs a register token for each of `num_test_time_registers`.")
        for pair in self.register_neurons or ():
            if len(pair) != 2 or not (0 <= pair[0] < self.num_hidden_layers and 0 <= pair[1] < self.intermediate_size):
                raise ValueError(f"`register_neurons` holds {pair}, which is not a (block, neuron) of this model.")
