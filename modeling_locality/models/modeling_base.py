"""What all locality models share: initialisation, strict loading, and the three task heads' forward passes.

A task class here expects its `base_model` to offer `pooled_width`, `stage_widths` and `feature_maps`.
"""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BackboneOutput, ImageClassifierOutput, SemanticSegmenterOutput
from transformers.utils import can_return_tuple

from .configuration_base import LocalityConfig
from .gaussian_bias import GaussianBias
from .losses import classification_loss, cross_entropy, share_of_step, upsampled_cross_entropy
from .recording import selected_states
from .segmentation_heads import HEADS, GuidedHead, resize

HEAD_PREFIXES = ("classifier.", "segmentation_head.")


class LocalityPreTrainedModel(PreTrainedModel):
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    image_processor: Any = None  # set by `convert`, and saved with the model

    def __init__(self, config: LocalityConfig) -> None:
        config.validate()  # overrides given to `from_pretrained` skip the config's own checks
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, GaussianBias) and module.gate is not None:
            init.zeros_(module.gate)
        elif isinstance(module, GuidedHead):  # with no norms between its layers, their scale must follow their width
            for layer in module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    init.kaiming_uniform_(layer.weight, a=5**0.5)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers, except that only a task head may be left at random values."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        unloaded = [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]
        random = sorted(name for name in unloaded if not name.startswith(HEAD_PREFIXES))
        if random:
            raise ValueError(
                f"The checkpoint has no fitting weights for {len(random)} backbone tensors, such as {random[0]}. "
                "To add the Gaussian bias or registers, change the image size or read another architecture, use "
                "`modeling_locality.convert`."
            )
        return (model, info) if output_loading_info else model

    def save_pretrained(
        self, save_directory: str | os.PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        if self.image_processor is not None and is_main_process:
            self.image_processor.save_pretrained(save_directory)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def _feature_maps(
        self, pixel_values: Tensor, indices: Sequence[int], normalize: bool, kwargs: dict[str, Any]
    ) -> tuple[list[Tensor], dict[str, tuple | None]]:
        """Run the encoder for a dense task: some stages' maps, and the optional outputs that the caller asked for."""
        asked = selected_states(self.config, kwargs.pop("output_hidden_states", None))
        needed = [*self.config.stages_behind(indices), *(asked or ())]
        outputs = self.base_model(pixel_values, output_hidden_states=needed, return_dict=True, **kwargs)
        maps = self.base_model.feature_maps(outputs, pixel_values.shape, indices, normalize)
        hidden_states = None
        if asked is not None:
            hidden_states = tuple(
                state if index in asked else None for index, state in enumerate(outputs.hidden_states)
            )
        return maps, {"hidden_states": hidden_states, "attentions": outputs.attentions}


class ClassificationModel(LocalityPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"

    def _add_head(self) -> None:
        self.classifier = nn.Linear(self.base_model.pooled_width, self.config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        """`labels` are (batch,) class ids or (batch, classes) soft targets. Both get softmax cross-entropy.

        `config.problem_type` can choose `"regression"` or `"multi_label_classification"` instead.
        """
        outputs = self.base_model(pixel_values, return_dict=True, **kwargs)
        logits = self.classifier(outputs.pooler_output)
        loss = None
        if labels is not None:
            loss = classification_loss(logits, labels, self.config.problem_type)
            loss = share_of_step(loss, labels, num_items_in_batch)
        return ImageClassifierOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )


class SegmentationModel(LocalityPreTrainedModel):
    _auto_class = "AutoModelForSemanticSegmentation"

    def _add_head(self) -> None:
        config = self.config
        widths = [self.base_model.stage_widths[index] for index in config.head_indices]
        self.segmentation_head = HEADS[config.segmentation_head](widths, config.num_labels, config.num_channels)
        self.post_init()

    def pad(self, images: Tensor, value: int = 0) -> Tensor:
        """The encoder drops what does not fill a patch. Padding first and cropping last keeps the edges aligned."""
        stride = self.base_model.stride
        bottom, right = ((side + stride - 1) // stride * stride - side for side in images.shape[-2:])
        return F.pad(images, (0, right, 0, bottom), value=value)

    def head_inputs(self, pixel_values: Tensor) -> list[Tensor]:
        """The (batch, width, rows, columns) maps that the head reads."""
        normalize = self.segmentation_head.reads_normalized
        return self._feature_maps(self.pad(pixel_values), self.config.head_indices, normalize, {})[0]

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        loss_only: bool = False,
        feature_maps: Sequence[Tensor] | None = None,
        upsample_logits: bool = True,
        **kwargs: Any,
    ) -> SemanticSegmenterOutput:
        """`logits` are (batch, classes, height, width), at the input's size. `labels` are masks of any size.

        With `loss_only` there are no `logits`, and those of the whole batch are never held at that size.
        `feature_maps` stand in for the encoder, and are what `head_inputs` gave. Without `upsample_logits`, `logits`
        are the head's own, over the input padded to whole patches, and there is no loss.
        """
        height, width = pixel_values.shape[-2:]
        padded, head, extras = self.pad(pixel_values), self.segmentation_head, dict[str, Any]()
        if feature_maps is None:
            feature_maps, extras = self._feature_maps(padded, self.config.head_indices, head.reads_normalized, kwargs)
        # Channels-last is the faster layout for the head, and the slower one for upsampling and the loss.
        coarse = head(feature_maps, padded).contiguous()
        if not upsample_logits:
            return SemanticSegmenterOutput(logits=coarse, **extras)

        def upsample(logits: Tensor) -> Tensor:
            return resize(logits, padded.shape[-2:])[..., :height, :width]

        if labels is None:
            return SemanticSegmenterOutput(logits=upsample(coarse), **extras)
        ignore_index, size = self.config.semantic_loss_ignore_index, labels.shape[-2:]
        if loss_only:
            logits = None
            loss = upsampled_cross_entropy(coarse, lambda part: resize(upsample(part), size), labels, ignore_index)
        else:
            logits = upsample(coarse)
            loss = cross_entropy(resize(logits, size), labels, ignore_index)
        return SemanticSegmenterOutput(loss=share_of_step(loss, labels, num_items_in_batch), logits=logits, **extras)


class BackboneModel(BackboneMixin, LocalityPreTrainedModel):
    _auto_class = "AutoBackbone"

    def _add_head(self) -> None:
        self.num_features = self.base_model.stage_widths
        self.post_init()

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BackboneOutput:
        """`feature_maps` holds the normalised patch tokens of `out_indices`, as (batch, width, rows, columns)."""
        features, extras = self._feature_maps(pixel_values, self.out_indices, True, kwargs)
        return BackboneOutput(feature_maps=tuple(maps.contiguous() for maps in features), **extras)
