"""Semantic segmentation as a task."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal, cast

from pydantic import NonNegativeFloat, NonNegativeInt
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from ...analysis.protocols.options import EvaluationOptions
from ...analysis.protocols.scored import Scored, mask_details
from ...analysis.protocols.segmentation import SegmentationScorer
from ...analysis.protocols.tiling import default_tiling
from ...backbones.conversion import Head
from ...backbones.exported import Tiling
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision
from ...core.errors import UserError
from ...core.options import Options, checked_size
from ...core.progress import progress
from ...data.decoding.masks import MaskFormat
from ...data.labels import Trained
from ...data.loading import Data, load_labelled
from ...data.options import DataOptions, MaskOptions, UnlabeledOptions
from ...data.rows import ImageRows, Row, sample_of
from ...metrics.review import titles_of
from ...models import IGNORE, LocalityImageProcessor, as_pair
from ...reports.card import CardSection
from ...training.parallel import will_shard
from ...transforms.photos import Intensity
from ...transforms.processors import scaling_processor
from ...transforms.segmentation_collator import SegmentationCollator
from ..building import build_model
from ..settings import Settings
from ..stages import Stages, UnreachedOptions
from ..task import PredictionOptions, Setup, SupervisedTask
from .calibration import calibrate
from .cutmix_views import CutMixViews, views_pay_off
from .loss import BalancedLoss, LossOptions, class_weights
from .merging import MergingSegmenter
from .predictions import MaskPrediction, MaskWriter, predict_masks
from .scale import PhotoScale, class_width, is_thin
from .views import PhotoViews

logger = logging.getLogger(__name__)

_HEAD_FIELDS = ("segmentation_head", "out_indices")
_MEASURED_MASKS = 16


@dataclass(kw_only=True, frozen=True)
class StageOptions(Options):
    """The first stage of a run.

    Attributes:
        head_first_steps: Train the head alone for this many steps, on features that are computed once.
        feature_cache_gb: The most memory that those features take in each process. The rest go to the disk.
        cutmix_views: Also train on CutMix views. `auto` chooses from the number of masks and the minutes.
        calibrate: If the classes are thin, shift each one's logit to where its IoU on the training photos is best.
    """

    head_first_steps: NonNegativeInt = 0
    feature_cache_gb: NonNegativeFloat = 3.0
    cutmix_views: bool | Literal["auto"] = False
    calibrate: bool = False


@dataclass(frozen=True)
class SegmentationOptions:
    collator: SegmentationCollator
    masks: MaskOptions
    unlabeled: UnlabeledOptions
    scale: PhotoScale
    loss: LossOptions
    stages: StageOptions


class SegmentationTask(SupervisedTask):
    head = Head(auto_class="AutoModelForSemanticSegmentation", fields=_HEAD_FIELDS, reads_pooled=False)
    options_class = SegmentationOptions
    config_keys = _HEAD_FIELDS
    card = CardSection(
        pipeline_tag="image-segmentation",
        purpose="for semantic segmentation",
        scores=titles_of("mean_iou", "pixel_accuracy"),
        options=("segmentation_head",),
    )

    def load_data(self, settings: Settings[SegmentationOptions]) -> Data:
        return load_labelled(settings.data, settings.task.masks, unlabeled_data=settings.task.unlabeled.unlabeled_data)

    def set_up(self, settings: Settings[SegmentationOptions], args: TrainingArguments) -> Setup:
        options = settings.task
        if options.stages.head_first_steps and (settings.data.streaming or will_shard(args)):
            raise UserError("A stream or a sharded model cannot cache features. Give `--head_first_steps 0`.")
        unlabeled_data = options.unlabeled.unlabeled_data
        needs_views = unlabeled_data or options.stages.cutmix_views is True
        if needs_views and not (options.stages.head_first_steps and options.stages.cutmix_views):
            raise UserError(
                "`cutmix_views` needs `head_first_steps` above 0, and `unlabeled_data` needs both of those. "
                "The recipe `segmentation/fast` sets them."
            )
        data = self.load_data(settings)
        assert data.mask_format is not None
        ignore_index = _config_ignore_index(data.mask_format, options.masks.ignore_index)
        model, inherited = build_model(settings, self.head, data.class_names, semantic_loss_ignore_index=ignore_index)
        if not model.segmentation_head.reads_normalized:
            model.base_model.layernorm.requires_grad_(False)  # it is unused, and DDP would wait for its gradient

        crop_size = as_pair(options.collator.crop_size or model.config.image_size)
        sizes = data.train_survey.sizes
        width = class_width(sample_of(data.rows["train"], _MEASURED_MASKS), len(data.class_names))
        has_thin_classes = is_thin(width, sizes)
        if has_thin_classes and model.config.segmentation_head == "guided":
            model.segmentation_head.start_from_edges()
        input_size = options.scale.for_photos(sizes, width)
        mask_options = asdict(data.mask_format)
        processor = scaling_processor(input_size, inherited, tile_size=list(crop_size), mask_options=mask_options)
        collator = replace(
            options.collator,
            num_labels=len(data.class_names),
            image_processor=processor,
            crop_size=crop_size,
            ignore_index=None,  # the rows' masks are class ids already
        )
        setup = Setup(data, model, collator)

        if options.loss != LossOptions():
            weights = class_weights(data, options.loss.class_weight_power)
            setup.loss = BalancedLoss(model, weights, options.loss.dice_weight, has_thin_classes)
            collator.training_flags = {"upsample_logits": False}
        if options.stages.head_first_steps:
            args.ddp_find_unused_parameters = True  # the first stage skips the backbone
            views = _views(setup, collator, settings, args)
            stages = Stages(views, options.stages.head_first_steps)
            setup.callbacks += [stages, UnreachedOptions(stages, settings.run)]
            if options.stages.calibrate and has_thin_classes and not data.mask_format.sparse:
                setup.finish = partial(calibrate, views, stages)
            setup.count_used_images = stages.count_used_photos
        return setup

    def evaluate(
        self,
        model: PreTrainedModel,
        processor: LocalityImageProcessor,
        data: DataOptions,
        masks: MaskOptions,
        options: EvaluationOptions,
    ) -> Scored:
        names = label_names(model.config)
        ignore_index = model.config.semantic_loss_ignore_index
        mask_format = MaskFormat(**processor.mask_options) if processor.mask_options else None
        if mask_format is None and masks == MaskOptions() and ignore_index >= 0 and ignore_index != 255:
            masks = MaskOptions(ignore_index=ignore_index)
        trained = Trained(intensity=Intensity.of(processor), classes=names, mask_format=mask_format)
        loaded = load_labelled(data, masks, with_train=False, trained=trained)
        assert loaded.mask_format is not None
        processor = _at_scale(processor, options.input_size)
        tile_size = checked_size("tile_size", options.tile_size) if options.tile_size else None
        ignored = loaded.mask_format.ignored_class
        scorer = SegmentationScorer(processor, len(names), ignored, tile_size, options.average_flips)
        with evaluating(model), precision(model, options.bf16):
            for row in progress(loaded.rows["eval"], "Scoring"):
                scorer.add(model, [row])
        results = {
            **scorer.compute(),
            "split": loaded.eval_name,
            "protocol": "mean_iou",
            "class_names": names,
            "tile_size": tile_size,
            "average_flips": options.average_flips,
            "merge_tokens": options.merge_tokens,
            **mask_details(processor, loaded.mask_format),
        }
        return Scored(results, self.main_score, scorer.log.counts, review=scorer.review(model.config, results))

    def merging_tokens(self, model: PreTrainedModel, share: float) -> PreTrainedModel:
        return cast(PreTrainedModel, MergingSegmenter(model, share))

    def tiling(self, model: PreTrainedModel, processor: LocalityImageProcessor) -> Tiling:
        return default_tiling(model, processor)

    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[MaskPrediction]:
        return predict_masks(model, _at_scale(processor, options.input_size), rows, options)

    def prediction_writer(self, config: PreTrainedConfig, options: PredictionOptions) -> MaskWriter:
        return MaskWriter(label_names(config), options)


def _views(setup: Setup, collator: SegmentationCollator, settings: Settings, args: TrainingArguments) -> PhotoViews:
    rows = cast(ImageRows, setup.data.rows["train"])
    unlabeled = setup.data.unlabeled
    options = settings.task.stages
    max_bytes = options.feature_cache_gb * 2**30
    wants_views = options.cutmix_views
    if wants_views == "auto":
        wants_views = views_pay_off(len(rows), settings.run.max_minutes, unlabeled is not None)
    if not wants_views:
        if unlabeled is not None:
            logger.warning(
                f"The unlabelled photos are left out, since {len(rows)} masks make better use of so short a run. To "
                "train on them too, run longer or give `--cutmix_views true`."
            )
        return PhotoViews(setup.model, args, rows, collator, max_bytes)
    and_unlabeled = "" if unlabeled is None else f" and of up to {len(unlabeled)} unlabelled ones"
    logger.info(f"Also training on CutMix views of the {len(rows)} labelled photos{and_unlabeled}.")
    return CutMixViews(setup.model, args, rows, collator, max_bytes, unlabeled)


def _at_scale(processor: LocalityImageProcessor, size: int | Sequence[int] | None) -> LocalityImageProcessor:
    return scaling_processor(size, processor, tile_size=processor.tile_size) if size else processor


def _config_ignore_index(mask_format: MaskFormat, given: int | None) -> int:
    """Return the config's ignore index. It suits anyone who fine-tunes the model on the masks as they are stored."""
    if given is not None and given >= mask_format.num_labels and given in mask_format.ignored:
        return given
    return 255 if mask_format.num_labels < 256 else IGNORE
