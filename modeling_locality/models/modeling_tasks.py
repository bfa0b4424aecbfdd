# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The classifier, the segmenter and the backbone. Each works with either encoder, which its `encoder_class` names."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BackboneOutput, ImageClassifierOutput, SemanticSegmenterOutput
from transformers.utils import can_return_tuple

from .configuration_base import LocalityConfig
from .heads import HEADS, ProbeHead, resize
from .image_processing_locality import LocalityImageProcessor
from .losses import classification_loss, cross_entropy, lean_segmentation_loss, share_of_step
from .modeling_base import LocalityPreTrainedModel


def _refuse_augmented_evaluation(model: nn.Module, is_augmented: Tensor | None) -> None:
    if is_augmented is not None and not model.training:
        raise ValueError(
            "This batch was augmented for training, but the model is in evaluation mode. With a Trainer, add "
            "`collator.attach(trainer)` before you train. In your own loop, call `model.train()` to train, and "
            "evaluate on `collator.evaluation_batch(rows)`."
        )


class ClassificationModel(LocalityPreTrainedModel):
    """An encoder with a linear classifier on its pooled vector."""

    _auto_class = "AutoModelForImageClassification"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        self.classifier = nn.Linear(self.base_model.pooled_width, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        is_augmented: Tensor | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        """Return the (batch, classes) logits of (batch, channels, height, width) images.

        Args:
            labels: (batch,) class ids, or (batch, classes) soft targets such as CutMix's.
            num_items_in_batch: The number of labels in all batches of this step, which the Trainer passes.
            is_augmented: A collator's mark on a training batch, which is refused in evaluation mode.
        """
        _refuse_augmented_evaluation(self, is_augmented)
        outputs = self.base_model(pixel_values, return_dict=True, **kwargs)
        logits = self.classifier(outputs.pooler_output)
        loss = None
        if labels is not None:
            loss = classification_loss(logits, labels, self.config.problem_type)
            loss = share_of_step(loss, labels, num_items_in_batch)
        return ImageClassifierOutput(loss, logits, outputs.hidden_states, outputs.attentions)


class SegmentationModel(LocalityPreTrainedModel):
    """An encoder with one of the segmentation heads in `heads.py`."""

    _auto_class = "AutoModelForSemanticSegmentation"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        last = config.num_hidden_layers
        if HEADS[config.segmentation_head] is ProbeHead:
            self.head_stages = [last]
        elif len(config.out_indices) > 1:
            self.head_stages = config.out_indices
        else:
            self.head_stages = sorted({math.ceil(last * quarter / 4) for quarter in (1, 2, 3, 4)})
        widths = [self.base_model.stage_widths[stage] for stage in self.head_stages]
        self.segmentation_head = HEADS[config.segmentation_head](config, widths)
        self.segmentation_head.reads_normalized = config.segmentation_head != "mlp"
        self.post_init()

    def fit_processor(self, processor: LocalityImageProcessor) -> LocalityImageProcessor:
        return processor.without_crop() if hasattr(processor, "without_crop") else processor

    def pad(self, images: Tensor, value: int = 0) -> Tensor:
        """Pad the bottom and the right to whole patches, because the encoder would drop the rest."""
        stride = self.base_model.stride
        bottom, right = [(side + stride - 1) // stride * stride - side for side in images.shape[-2:]]
        return F.pad(images, (0, right, 0, bottom), value=value)

    def head_inputs(self, pixel_values: Tensor) -> list[Tensor]:
        """Return the (batch, width, rows, columns) maps that the head reads. `forward` takes them as `feature_maps`."""
        return self._head_inputs(self.pad(pixel_values), {})[0]

    def _head_inputs(self, padded: Tensor, kwargs: dict[str, Any]) -> tuple[list[Tensor], dict]:
        outputs, optional = self._encode(padded, self.head_stages, kwargs)
        normalize = self.segmentation_head.reads_normalized
        return self.base_model.feature_maps(outputs, padded.shape, self.head_stages, normalize), optional

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        loss_only: bool = False,
        feature_maps: Sequence[Tensor] | None = None,
        upsample_logits: bool = True,
        is_augmented: Tensor | None = None,
        **kwargs: Any,
    ) -> SemanticSegmenterOutput:
        """Return (batch, classes, height, width) logits at the input's size.

        Args:
            labels: (batch, height, width) masks of any size.
            num_items_in_batch: The number of labels other than -100 in all batches of this step, as the Trainer counts.
            loss_only: Leave the logits out, to save memory.
            feature_maps: The result of `head_inputs`, which replaces the encoder's pass.
            upsample_logits: If False, there is no loss, and the logits cover the padded input at the head's resolution.
            is_augmented: A collator's mark on a training batch, which is refused in evaluation mode.
        """
        _refuse_augmented_evaluation(self, is_augmented)
        padded = self.pad(pixel_values)
        maps, optional = self._head_inputs(padded, kwargs) if feature_maps is None else (feature_maps, {})
        coarse = self.segmentation_head(maps, padded).contiguous()  # Channels-last would upsample slowly.

        def upsample(logits: Tensor) -> Tensor:
            return resize(logits, padded.shape[-2:])[..., : pixel_values.shape[-2], : pixel_values.shape[-1]]

        if labels is None or not upsample_logits:
            return SemanticSegmenterOutput(logits=upsample(coarse) if upsample_logits else coarse, **optional)
        ignore_index = self.config.semantic_loss_ignore_index
        if loss_only:
            loss = lean_segmentation_loss(coarse, upsample, labels, ignore_index)
        else:
            logits = upsample(coarse)
            loss = cross_entropy(resize(logits, labels.shape[-2:]), labels, ignore_index)
        loss = share_of_step(loss, labels, num_items_in_batch)
        return SemanticSegmenterOutput(loss=loss, logits=None if loss_only else logits, **optional)


class BackboneModel(BackboneMixin, LocalityPreTrainedModel):
    """An encoder as a backbone for transformers' dense models, such as DPT and Mask2Former."""

    _auto_class = "AutoBackbone"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        self.num_features = self.base_model.stage_widths
        self.post_init()

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BackboneOutput:
        """Return the patches of the stages in `out_indices`, as (batch, width, rows, columns) feature maps."""
        outputs, optional = self._encode(pixel_values, self.out_indices, kwargs)
        maps = self.base_model.feature_maps(outputs, pixel_values.shape, self.out_indices, self.config.apply_layernorm)
        if not self.config.reshape_hidden_states:  # DPT expects exactly one class token, and then the patches.
            for index, stage in enumerate(self.out_indices):
                patches = maps[index].flatten(2).mT
                first = patches.mean(1, keepdim=True)
                if self.config.num_class_tokens:
                    tokens = outputs.hidden_states[stage]
                    first = (self.base_model.normalize(tokens) if self.config.apply_layernorm else tokens)[:, :1]
                maps[index] = torch.cat([first, patches], dim=1)
        return BackboneOutput(feature_maps=tuple(stage.contiguous() for stage in maps), **optional)
