"""The one ViT, and its task heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .attention import LocalityViTAttention
from .attention_pooling import AttentionPooler
from .block import LayerScale, LocalityViTLayer
from .configuration_locality_vit import LocalityViTConfig
from .embeddings import LocalityViTEmbeddings
from .jumbo import JUMBO_EPS, JumboLayerNorm, JumboMLP
from .mimetic import initialize_attention, sine_cosine_table
from .modeling_base import BackboneModel, ClassificationModel, LocalityPreTrainedModel, SegmentationModel
from .pooling import JOINING_POOLINGS, pool
from .readout import read_out
from .recording import Recording
from .rope import MixedRoPE

if TYPE_CHECKING:  # from a local folder, older transformers copies only the files that this one names
    from .configuration_base import LocalityConfig  # noqa: F401
    from .cpu_bfloat16 import attend_by_products  # noqa: F401
    from .gaussian_bias import GaussianBias  # noqa: F401
    from .lean_attention import LeanGaussianAttention  # noqa: F401
    from .losses import classification_loss  # noqa: F401
    from .recomputed_attention import recomputed_attention  # noqa: F401
    from .requirements import MIN_TRANSFORMERS  # noqa: F401
    from .segmentation_heads import HEADS  # noqa: F401


@dataclass
class ProjectedOutput(BaseModelOutputWithPooling):
    image_embeds: Tensor | None = None

    def to_tuple(self) -> tuple[Any, ...]:
        """Return what an encoder without a projection would, so that unpacking works for both."""
        return tuple(value for name, value in self.items() if name != "image_embeds")


class LocalityViTPreTrainedModel(LocalityPreTrainedModel):
    config: LocalityViTConfig
    config_class = LocalityViTConfig
    base_model_prefix = "vit"
    _no_split_modules = ["LocalityViTLayer"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LocalityViTEmbeddings | AttentionPooler):
            for parameter in module.parameters(recurse=False):
                init.trunc_normal_(parameter, std=self.config.initializer_range)
        elif isinstance(module, LayerScale):
            init.constant_(module.scale, self.config.layerscale_value)
        elif isinstance(module, MixedRoPE):
            init.copy_(module.frequencies, module.initial_frequencies())


class LocalityViTModel(LocalityViTPreTrainedModel):
    """The encoder. It takes any height and width, and drops what does not fill a patch.

    `last_hidden_state` is after the final LayerNorm and before PRR, ordered CLS (or the Jumbo tokens), registers,
    patches. `hidden_states` holds the embedding and then each block's output, before the final LayerNorm.
    """

    _auto_class = "AutoModel"

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config)
        self.embeddings = LocalityViTEmbeddings(config)
        self.layers = nn.ModuleList(LocalityViTLayer(config, index) for index in range(config.num_hidden_layers))
        has_jumbo = config.num_jumbo_tokens > 0
        self.jumbo_mlp = JumboMLP(config) if has_jumbo else None
        self.jumbo_layernorm = JumboLayerNorm(config) if has_jumbo else None
        self.layernorm = nn.LayerNorm(config.hidden_size, eps=JUMBO_EPS if has_jumbo else config.layer_norm_eps)
        self.stride = config.patch_size
        self.stage_widths = [config.hidden_size] * (config.num_hidden_layers + 1)
        self.pooled_width = config.hidden_size * (
            2 if config.pooling in JOINING_POOLINGS else config.num_jumbo_tokens or 1
        )
        self.pooler = AttentionPooler(config) if config.pooling == "attention" else None
        self.visual_projection = None
        if config.projection_dim:
            self.visual_projection = nn.Linear(self.pooled_width, config.projection_dim, bias=False)
        self.post_init()
        if config.mimetic_init and self.device.type != "meta":  # a model that is being loaded is on `meta`
            self._start_mimetically()

    @torch.no_grad()
    def _start_mimetically(self) -> None:
        for attention in self.layers.modules():
            if isinstance(attention, LocalityViTAttention):
                initialize_attention(attention)
        # At `initializer_range`, the positions would be five times as large as what a patch shows.
        nn.init.kaiming_uniform_(self.embeddings.projection.weight, a=5**0.5)
        table = sine_cosine_table(self.config.grid, self.config.hidden_size)
        assert self.embeddings.position_embeddings is not None
        self.embeddings.position_embeddings[0, -len(table) :] = table

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.projection

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        config = self.config
        recording = Recording(config, kwargs)
        hidden_states, grid = self.embeddings(pixel_values)
        recording.add_state(hidden_states)
        for layer in self.layers:
            hidden_states = layer(hidden_states, grid, self.jumbo_mlp, recording.wants_attentions)
            if recording.wants_attentions:
                hidden_states, probabilities = hidden_states
                recording.add_attention(probabilities)
            recording.add_state(hidden_states)
        if config.normalize_after_pooling:
            tokens = hidden_states
            pooled = self.layernorm(self._pool(tokens))
        else:
            tokens = self._normalize(hidden_states)
            pooled = self._pool(tokens)
        outputs = {"last_hidden_state": tokens, "pooler_output": pooled, **recording.outputs(tokens)}
        if self.visual_projection is None:
            return BaseModelOutputWithPooling(**outputs)
        return ProjectedOutput(**outputs, image_embeds=self.visual_projection(pooled))

    def _normalize(self, tokens: Tensor) -> Tensor:
        if self.jumbo_layernorm is None:
            return self.layernorm(tokens)
        jumbo, others = tokens[:, : self.config.num_jumbo_tokens], tokens[:, self.config.num_jumbo_tokens :]
        return torch.cat([self.jumbo_layernorm(jumbo).view_as(jumbo), self.layernorm(others)], dim=1)

    def _pool(self, tokens: Tensor) -> Tensor:
        if self.pooler is not None:
            return self.pooler(tokens)
        config = self.config
        return pool(
            tokens, config.pooling, config.num_attention_heads, config.num_class_tokens, config.num_prefix_tokens
        )

    def feature_maps(
        self, outputs: BaseModelOutputWithPooling, shape: Sequence[int], indices: Sequence[int], normalize: bool
    ) -> list[Tensor]:
        """The patch tokens of some stages as (batch, width, rows, columns), for an input of `shape`.

        Where the config has a readout, that is the last stage.
        """
        config = self.config
        grid = (shape[-2] // self.stride, shape[-1] // self.stride)

        def patches(index: int, normalize: bool) -> Tensor:
            tokens = outputs.hidden_states[index][:, config.num_prefix_tokens :]
            return (self.layernorm(tokens) if normalize else tokens).unflatten(1, grid)

        def stage(index: int) -> Tensor:
            if config.has_readout and index in (-1, config.num_hidden_layers):
                return read_out([patches(block, True) for block in config.blocks_read], config.readout_smoothing)
            return patches(index, normalize)

        return [stage(index).permute(0, 3, 1, 2) for index in indices]


class LocalityViTForImageClassification(ClassificationModel, LocalityViTPreTrainedModel):
    """A linear classifier on the pooled vector."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config)
        self.vit = LocalityViTModel(config)
        self._add_head()


class LocalityViTForSemanticSegmentation(SegmentationModel, LocalityViTPreTrainedModel):
    """The head that `config.segmentation_head` names, on the patch tokens."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config)
        self.vit = LocalityViTModel(config)
        self._add_head()


class LocalityViTBackbone(BackboneModel, LocalityViTPreTrainedModel):
    """Feature maps for transformers' own decoders, such as UperNet."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config)
        self.vit = LocalityViTModel(config)
        self._add_head()
