"""Semantic segmentation as a task."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel

from ...backbones.conversion import Head
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision
from ...core.output_folder import OutputFolder
from ...core.progress import progress
from ...core.storage import Json
from ...core.validation import checked_size
from ...data.decoding.masks import MaskFormat
from ...data.decoding.photos import Intensity
from ...data.loading import Trained, load_labelled
from ...data.options import DataOptions, MaskOptions
from ...data.rows import Row
from ...metrics.titles import titles_of
from ...models import LocalityImageProcessor
from ...models.configuration_base import as_pair
from ...models.losses import IGNORE
from ...protocols.mask_details import mask_details
from ...protocols.options import EvaluationOptions
from ...reports.card import CardSection
from ...transforms.processors import scaling_processor
from ..building import build_model
from ..task import PredictionOptions, Settings, Setup, SupervisedTask
from .collator import SegmentationCollator
from .frozen_views import HeadFirst
from .loss import LossOptions, class_weights
from .predictions import MaskPrediction, predict_masks, write_masks
from .scale import PhotoScale
from .scorer import SegmentationScorer
from .trainer import SegmentationTrainer

_HEAD_FIELDS = ("segmentation_head", "out_indices")


class SegmentationTask(SupervisedTask):
    head = Head(auto_class="AutoModelForSemanticSegmentation", fields=_HEAD_FIELDS, reads_pooled=False)
    option_classes = (SegmentationCollator, MaskOptions, PhotoScale, LossOptions, HeadFirst)
    config_keys = _HEAD_FIELDS
    card = CardSection(
        pipeline_tag="image-segmentation",
        purpose="for semantic segmentation",
        scores=titles_of("mean_iou", "pixel_accuracy"),
        options=("segmentation_head",),
    )

    def set_up(self, settings: Settings) -> Setup:
        data = load_labelled(settings.data_options(), MaskOptions(**settings.given(MaskOptions)))
        assert data.mask_format is not None
        ignore_index = _stored_ignore_index(data.mask_format, settings["ignore_index"])
        model, inherited = build_model(settings, self.head, data.class_names, semantic_loss_ignore_index=ignore_index)
        if not model.segmentation_head.reads_normalized:
            model.base_model.layernorm.requires_grad_(False)  # unused, which DDP would otherwise wait for
        crop_size = as_pair(settings["crop_size"] or model.config.image_size)
        processor = scaling_processor(
            PhotoScale(**settings.given(PhotoScale)).for_photos(data.train_survey.sizes),
            inherited,
            tile_size=list(crop_size),
            mask_options=dataclasses.asdict(data.mask_format),
        )
        options: Json = settings.given(SegmentationCollator) | {"crop_size": crop_size}
        trainer = partial(
            SegmentationTrainer,
            loss=LossOptions(**settings.given(LossOptions)),
            weights=class_weights(data, settings["class_weight_power"]),
            head_first=HeadFirst(**settings.given(HeadFirst)),
        )
        return Setup(
            data, model, SegmentationCollator(image_processor=processor, ignore_index=None, **options), trainer
        )

    def evaluate(
        self,
        model: PreTrainedModel,
        processor: LocalityImageProcessor,
        data: DataOptions,
        masks: MaskOptions,
        options: EvaluationOptions,
    ) -> Json:
        names, ignore_index = label_names(model.config), model.config.semantic_loss_ignore_index
        known = MaskFormat(**processor.mask_options) if processor.mask_options else None
        if known is None and masks == MaskOptions() and ignore_index >= 0 and ignore_index != 255:
            masks = MaskOptions(ignore_index=ignore_index)
        trained = Trained(intensity=Intensity.of(processor), classes=names, mask_format=known)
        loaded = load_labelled(data, masks, with_train=False, trained=trained)
        assert loaded.mask_format is not None
        processor = _at_scale(processor, options.input_size)
        tile_size = checked_size("tile_size", options.tile_size) if options.tile_size else None
        ignored = loaded.mask_format.ignored_class
        scorer = SegmentationScorer(processor, len(names), ignored, tile_size, options.average_flips)
        with evaluating(model), precision(model, options.bf16):
            for row in progress(loaded.rows["eval"], "Scoring"):
                scorer.add(model, [row])
        details: Json = {
            "split": loaded.eval_name,
            "protocol": "mean_iou",
            "class_names": names,
            "tile_size": tile_size,
        }
        details |= {"average_flips": options.average_flips} | mask_details(processor, loaded.mask_format)
        results = scorer.compute() | details
        return results | {"review": scorer.review(model.config, results)}

    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[MaskPrediction]:
        return predict_masks(model, _at_scale(processor, options.input_size), rows, options)

    def write_predictions(
        self, predictions: Iterable[MaskPrediction], config: PreTrainedConfig, output: OutputFolder
    ) -> Path:
        return write_masks(predictions, label_names(config), output)


def _at_scale(processor: LocalityImageProcessor, size: int | Sequence[int] | None) -> LocalityImageProcessor:
    return scaling_processor(size, processor, tile_size=processor.tile_size) if size else processor


def _stored_ignore_index(mask_format: MaskFormat, given: int | None) -> int:
    """The value for the config, which serves those who train the model further on the masks as they are stored."""
    if given is not None and given >= mask_format.num_labels and given in mask_format.ignored:
        return given
    return 255 if mask_format.num_labels < 256 else IGNORE
