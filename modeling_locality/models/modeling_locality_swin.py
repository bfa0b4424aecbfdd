"""The locality Swin, and its task heads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .configuration_locality_swin import LocalitySwinConfig
from .modeling_base import BackboneModel, ClassificationModel, LocalityPreTrainedModel, SegmentationModel
from .pooling import refine
from .recording import Recording
from .swin_stage import LocalitySwinEmbeddings, LocalitySwinStage
from .swin_windows import RelativePositionBias

if TYPE_CHECKING:  # from a local folder, older transformers copies only the files that this one names
    from .attention import attend  # noqa: F401
    from .configuration_base import FORMAT_VERSION  # noqa: F401
    from .configuration_locality_vit import LocalityViTConfig  # noqa: F401
    from .cpu_bfloat16 import attend_by_products  # noqa: F401
    from .gaussian_bias import GaussianBias  # noqa: F401
    from .lean_attention import LeanGaussianAttention  # noqa: F401
    from .losses import classification_loss  # noqa: F401
    from .recomputed_attention import recomputed_attention  # noqa: F401
    from .requirements import MIN_TRANSFORMERS  # noqa: F401
    from .rope import MixedRoPE  # noqa: F401
    from .segmentation_heads import HEADS  # noqa: F401


class LocalitySwinPreTrainedModel(LocalityPreTrainedModel):
    config: LocalitySwinConfig
    config_class = LocalitySwinConfig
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
        recording = Recording(config, kwargs)
        hidden_states = self.embeddings(pixel_values)
        recording.add_state(hidden_states)
        for index, stage in enumerate(self.layers):
            grid = config.stage_grid(max(index - 1, 0), pixel_values.shape[2:])
            hidden_states = stage(hidden_states, grid, recording)
            recording.add_state(hidden_states)
        tokens = self.layernorm(hidden_states)
        refined = refine(tokens, config.num_heads[-1], tokens.shape[1]) if config.pooling == "prr" else tokens
        return BaseModelOutputWithPooling(
            last_hidden_state=tokens, pooler_output=refined.mean(1), **recording.outputs(tokens)
        )

    def feature_maps(
        self, outputs: BaseModelOutputWithPooling, shape: Sequence[int], indices: Sequence[int], normalize: bool
    ) -> list[Tensor]:
        """Some stages as (batch, width, rows, columns). Only the last has a LayerNorm with weights."""
        maps = []
        for index in (index % len(outputs.hidden_states) for index in indices):
            tokens = outputs.hidden_states[index]
            if normalize:
                is_last = index == len(self.layers)
                tokens = self.layernorm(tokens) if is_last else F.layer_norm(tokens, tokens.shape[-1:])
            maps.append(tokens.mT.unflatten(2, self.config.stage_grid(max(index - 1, 0), shape[-2:])))
        return maps


class LocalitySwinForImageClassification(ClassificationModel, LocalitySwinPreTrainedModel):
    """A linear classifier on the pooled vector."""

    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__(config)
        self.swin = LocalitySwinModel(config)
        self._add_head()


class LocalitySwinForSemanticSegmentation(SegmentationModel, LocalitySwinPreTrainedModel):
    """The head that `config.segmentation_head` names."""

    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__(config)
        self.swin = LocalitySwinModel(config)
        self._add_head()


class LocalitySwinBackbone(BackboneModel, LocalitySwinPreTrainedModel):
    """Feature maps for transformers' own decoders, such as UperNet."""

    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__(config)
        self.swin = LocalitySwinModel(config)
        self._add_head()
