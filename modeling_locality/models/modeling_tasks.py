# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The classifier, the segmenter and the backbone. Each works with either encoder, which its `encoder_class` names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BackboneOutput, ImageClassifierOutput, SemanticSegmenterOutput
from transformers.utils import can_return_tuple

from .configuration_base import LocalityConfig
from .heads import HEADS, PatchHead, ProbeHead, resize, with_nothing
from .image_processing_locality import LocalityImageProcessor
from .losses import classification_loss, cross_entropy, lean_segmentation_loss, patch_loss, share_of_step
from .modeling_base import LocalityPreTrainedModel


def _refuse_augmented_evaluation(model: nn.Module, is_augmented: Tensor | None) -> None:
    if is_augmented is not None and not model.training:
        raise ValueError(
            "This batch was augmented for training, but the model is in evaluation mode. With a Trainer, add "
            "`collator.attach(trainer)` before you train. In your own loop, call `model.train()` to train, and "
            "evaluate on `collator.evaluation_batch(rows)`."
        )


@dataclass
class HeatmapOutput(ImageClassifierOutput):
    """A classifier's output, with each class's probability in each patch as (batch, classes, rows, columns)."""

    heatmaps: Tensor | None = None


class ClassificationModel(LocalityPreTrainedModel):
    """An encoder with a linear classifier on its pooled vector. A `PatchHead` adds to those logits, and gives maps."""

    _auto_class = "AutoModelForImageClassification"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        self.classifier = nn.Linear(self.base_model.pooled_width, config.num_labels)
        self.patch_head = None
        if config.classification_head == "patch":
            self.head_stages = sorted({math.ceil(config.num_hidden_layers * quarter / 4) for quarter in (2, 3, 4)})
            self.patch_head = PatchHead(len(self.head_stages) * config.hidden_size, config.num_labels)
        self.post_init()

    def head_inputs(self, pixel_values: Tensor) -> list[Tensor]:
        """Return the (batch, width, rows, columns) maps that the patch head reads, and the pooled vector as 1x1."""
        return self._head_inputs(pixel_values, {})[0]

    def _head_inputs(self, pixel_values: Tensor, kwargs: dict[str, Any]) -> tuple[list[Tensor], dict]:
        outputs, optional = self._encode(pixel_values, self.head_stages, kwargs)
        maps = self.base_model.feature_maps(outputs, pixel_values.shape, self.head_stages, normalize=True)
        return [*maps, outputs.pooler_output[:, :, None, None]], optional

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        is_augmented: Tensor | None = None,
        feature_maps: Sequence[Tensor] | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        """Return the (batch, classes) logits of (batch, channels, height, width) images, and a patch head's `heatmaps`.

        Args:
            labels: (batch,) class ids, or (batch, classes) soft targets such as CutMix's. The maps learn from
                (batch, rows, columns) ids instead, in which `num_labels` means that a patch shows nothing.
            num_items_in_batch: The number of labels in all batches of this step, which the Trainer passes.
            is_augmented: A collator's mark on a training batch, which is refused in evaluation mode.
            feature_maps: With a patch head, the result of `head_inputs`, which replaces the encoder's pass.
        """
        _refuse_augmented_evaluation(self, is_augmented)

        def loss_of(logits: Tensor, patch_logits: Tensor | None = None) -> Tensor | None:
            if labels is None:
                return None
            if patch_logits is not None and labels.ndim == 3:
                return share_of_step(patch_loss(patch_logits, labels), labels, num_items_in_batch)
            loss = classification_loss(logits, labels, self.config.problem_type)
            return share_of_step(loss, labels, num_items_in_batch)

        if self.patch_head is None:
            outputs = self.base_model(pixel_values, return_dict=True, **kwargs)
            logits = self.classifier(outputs.pooler_output)
            return ImageClassifierOutput(loss_of(logits), logits, outputs.hidden_states, outputs.attentions)

        inputs, optional = self._head_inputs(pixel_values, kwargs) if feature_maps is None else (feature_maps, {})
        logits, patch_logits = self.patch_head(inputs[:-1])
        logits = logits + self.classifier(inputs[-1].flatten(1))
        # The photo's probabilities are each patch's prior, so a class that the photo does not have stays dark.
        heatmaps = with_nothing(patch_logits + logits.log_softmax(1)[:, :, None, None]).softmax(1)[:, :-1]
        return HeatmapOutput(loss=loss_of(logits, patch_logits), logits=logits, heatmaps=heatmaps, **optional)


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
