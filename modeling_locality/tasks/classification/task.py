"""Classification as a task."""

import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic import NonNegativeInt
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ...analysis.protocols.classification import ClassificationScorer
from ...analysis.protocols.options import EvaluationOptions
from ...analysis.protocols.scored import Scored
from ...backbones.conversion import Head
from ...backbones.loading import ModelSource
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision
from ...core.errors import UserError
from ...core.options import Options, checked_size, require_choice
from ...core.progress import batched, progress
from ...data.labels import Trained
from ...data.loading import Data, load_labelled
from ...data.options import DataOptions, MaskOptions, require_no_mask_options
from ...data.rows import ImageRows, Row, sample_of
from ...metrics.review import Review, titles_of
from ...models import LocalityImageProcessor, as_pair
from ...reports.card import CUTMIX, CardSection, Citation
from ...training.parallel import will_shard
from ...transforms.cutmix_collator import CutMixCollator
from ...transforms.photos import Intensity
from ...transforms.processors import at_size, output_size, scaling_processor
from ..building import build_model
from ..framing import CropFraming, framing_processor, require_whole_patch, whole_photo_size
from ..settings import Settings
from ..stages import Stages
from ..task import PredictionOptions, Setup, SupervisedTask
from .evidence import require_heatmaps
from .patch_views import PatchViews
from .pictures import add_heatmaps
from .predictions import LabelPrediction, LabelWriter, predict_labels

# With the patch head, a photo has as many patches as its own pixels fill, within these limits. The more photos there
# are, the fewer patches each one gets, so that a few hundred photos take minutes on a CPU.
_MIN_PATCHES = 256
_MAX_PATCHES = (330, 1024)  # for many photos, and for few
_PATCHES_IN_ALL = 80_000
_FEATURES_SHARE = 0.75  # of a time budget, at most, goes into running the backbone


@dataclass(kw_only=True, frozen=True)
class SmallSetOptions(Options):
    """What a small set of photos needs.

    Attributes:
        min_steps: Train for this many steps if `num_train_epochs` comes to fewer.
        normal_class: For the patch head, the class without a defect, or `none`. By default it is found in the photos.
    """

    min_steps: NonNegativeInt = 0
    normal_class: str | None = "auto"


@dataclass(frozen=True)
class ClassificationOptions:
    collator: CutMixCollator
    framing: CropFraming
    small_sets: SmallSetOptions


def _citations(stored_keys: Mapping[str, Any]) -> list[Citation]:
    """Cite the CutMix paper, unless the run's recipe turned CutMix off."""
    if stored_keys.get("cutmix_alpha") == 0 or stored_keys.get("mix_prob") == 0:
        return []
    return [CUTMIX]


def _require_no_flip(average_flips: bool) -> None:
    if average_flips:
        raise UserError("`average_flips` applies to segmenters.")


def _check_options(settings: Settings[ClassificationOptions], args: TrainingArguments, has_patch_head: bool) -> None:
    options = settings.task
    if options.collator.whole_photo and options.framing.eval_crop_ratio:
        raise UserError("`eval_crop_ratio` crops the photo. Give `--whole_photo false` with it.")
    if not has_patch_head:
        if options.small_sets.normal_class != "auto":
            raise UserError("`normal_class` applies to the patch head, which the recipe `classification/fast` trains.")
    elif settings.run.trainable != "head" or settings.data.streaming or will_shard(args):
        raise UserError(
            "The patch head learns from a frozen backbone's cached features, so it needs `trainable: head`, and cannot "
            "read a stream or be sharded. Use `classification/finetune` for those."
        )


def _auto_size(data: Data, model: PreTrainedModel, processor: LocalityImageProcessor) -> tuple[int, int]:
    """Return the size for whole photos. A model that is fine-tuned keeps the area that it was trained on."""
    sizes = data.train_survey.sizes
    if not sizes:  # `check_data` is off
        sizes = Counter((row["image"].shape[2], row["image"].shape[1]) for row in sample_of(data.rows["train"], 32))
    stride = model.base_model.stride
    num_patches = math.prod(output_size(processor) or as_pair(model.config.image_size)) / stride**2
    if model.patch_head is not None:
        own_patches = statistics.median(map(math.prod, sizes.elements())) / stride**2
        most = min(max(_PATCHES_IN_ALL / len(cast(ImageRows, data.rows["train"])), _MAX_PATCHES[0]), _MAX_PATCHES[1])
        num_patches = max(min(own_patches, most), min(num_patches, _MIN_PATCHES))
    return whole_photo_size(sizes, num_patches, stride)


def _apply_min_steps(args: TrainingArguments, num_photos: int, min_steps: int) -> None:
    """Lengthen a run of too few steps. Its epochs are then too short to score and save after each."""
    per_step = args.train_batch_size * args.world_size * args.gradient_accumulation_steps
    if args.num_train_epochs * math.ceil(num_photos / per_step) >= min_steps:
        return
    args.max_steps = min_steps
    interval = math.ceil(min_steps / args.num_train_epochs)
    args.logging_steps = min(args.logging_steps, interval)
    if args.eval_strategy == "epoch":
        args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, interval
    if args.save_strategy == "epoch":
        args.save_strategy, args.save_steps = SaveStrategy.STEPS, interval


def _add_patch_stage(
    setup: Setup, settings: Settings[ClassificationOptions], args: TrainingArguments, started: float
) -> None:
    names = setup.data.class_names
    name = settings.task.small_sets.normal_class
    if name is None:  # `none` is also a usual name for the class without a defect
        name = next((each for each in names if each.lower() == "none"), None)
    else:
        require_choice("normal_class", name, ["auto", *names])
    processor = setup.collator.processor
    views = PatchViews(setup.model.to(args.device), args, cast(ImageRows, setup.data.rows["train"]), processor)
    seconds = 60 * (settings.run.max_minutes or math.inf)
    views.fit(name if name in (None, "auto") else names.index(name), started + _FEATURES_SHARE * seconds)
    stages = Stages(views, head_steps=sys.maxsize)
    setup.callbacks.append(stages)
    setup.count_used_images = stages.count_used_photos


class ClassificationTask(SupervisedTask):
    head = Head(auto_class="AutoModelForImageClassification", fields=("pooling", "classification_head"))
    config_keys = ("classification_head",)
    options_class = ClassificationOptions
    other_scores = ("loss", "top5_accuracy")
    card = CardSection(
        pipeline_tag="image-classification",
        purpose="that classifies images",
        scores=titles_of("accuracy"),
        citations=_citations,
        options=("classification_head",),
    )

    def set_up(self, settings: Settings[ClassificationOptions], args: TrainingArguments) -> Setup:
        started = time.monotonic()
        options = settings.task
        has_patch_head = settings.config.get("classification_head") == "patch"
        _check_options(settings, args, has_patch_head)
        data = load_labelled(settings.data)
        model, inherited = build_model(settings, self.head, data.class_names)
        if model.patch_head is not None and not has_patch_head:  # training the backbone would spoil the source's maps
            model, inherited = build_model(settings, self.head, data.class_names, classification_head="linear")
        if model.config.problem_type != "single_label_classification":
            model.config.problem_type = None  # the data has one label per image, whatever the source was trained on
        crop_size = options.collator.crop_size
        processor = framing_processor(options.framing, crop_size, model.config, inherited)
        if options.collator.whole_photo:
            size = crop_size or _auto_size(data, model, processor)
            processor = scaling_processor(checked_size("crop_size", size), inherited)
        require_whole_patch(crop_size or model.config.image_size, model.config)
        collator = replace(options.collator, num_labels=len(data.class_names), image_processor=processor)
        setup = Setup(data, model, collator)
        if has_patch_head:
            _add_patch_stage(setup, settings, args, started)
        elif args.max_steps < 0 and isinstance(rows := data.rows["train"], ImageRows):
            _apply_min_steps(args, len(rows), options.small_sets.min_steps)
        return setup

    def evaluate(
        self,
        model: PreTrainedModel,
        processor: LocalityImageProcessor,
        data: DataOptions,
        masks: MaskOptions,
        options: EvaluationOptions,
    ) -> Scored:
        require_no_mask_options(masks, "a classifier")
        _require_no_flip(options.average_flips)
        names = label_names(model.config)
        trained = Trained(intensity=Intensity.of(processor), classes=names)
        loaded = load_labelled(data, with_train=False, trained=trained)
        if options.input_size:
            processor = at_size(processor, checked_size("input_size", options.input_size))
        collator = CutMixCollator(len(names), image_processor=processor)
        scorer = ClassificationScorer(processor)
        rows = map(collator.preprocessed, progress(loaded.rows["eval"], "Scoring"))
        with evaluating(model), precision(model, options.bf16):
            for batch in batched(rows, options.batch_size):
                scorer.add(model, collator.scoring_batch(batch))
        results = scorer.compute() | {"split": loaded.eval_name, "protocol": "accuracy"}
        review = scorer.review(model.config, results)
        self.add_pictures(review, model, processor)
        return Scored(results, self.main_score, scorer.log.counts, review)

    def add_pictures(self, review: Review, model: ModelSource, processor: LocalityImageProcessor) -> None:
        add_heatmaps(review, model, processor)

    def check_outputs(self, model: PreTrainedModel, options: PredictionOptions) -> None:
        if options.save_confidence:
            raise UserError("`save_confidence` applies to segmenters. For a classifier, give `--save_heatmaps`.")
        if options.format and model.config.classification_head != "patch":
            raise UserError("`format` needs outlines, which only segmenters and `classification/fast` models give.")
        if options.save_heatmaps:
            require_heatmaps(model)

    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[LabelPrediction]:
        _require_no_flip(options.average_flips)
        if options.input_size:
            processor = at_size(processor, checked_size("input_size", options.input_size))
        return predict_labels(model, processor, rows, options)

    def prediction_writer(self, config: PreTrainedConfig, options: PredictionOptions) -> LabelWriter:
        return LabelWriter(label_names(config), options)
