"""Classification as a task."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from ...analysis.protocols.classification import ClassificationScorer
from ...analysis.protocols.options import EvaluationOptions
from ...analysis.protocols.scored import Scored
from ...backbones.conversion import Head
from ...backbones.loading import ModelSource
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision
from ...core.errors import UserError
from ...core.options import checked_size
from ...core.progress import batched, progress
from ...data.labels import Trained
from ...data.loading import load_labelled
from ...data.options import DataOptions, MaskOptions, require_no_mask_options
from ...data.rows import Row, Rows
from ...metrics.review import Review, titles_of
from ...models import LocalityImageProcessor
from ...reports.card import CUTMIX, CardSection, Citation
from ...transforms.cutmix_collator import CutMixCollator
from ...transforms.photos import Intensity
from ...transforms.processors import at_size
from ..building import build_model
from ..framing import CropFraming, framing_processor, require_whole_patch
from ..settings import Settings
from ..task import PredictionOptions, Setup, SupervisedTask
from .patch_classes import classify_patches
from .predictions import LabelPrediction, LabelWriter, predict_labels


@dataclass(frozen=True)
class ClassificationOptions:
    collator: CutMixCollator
    framing: CropFraming


def _citations(stored_keys: Mapping[str, Any]) -> list[Citation]:
    """Cite the CutMix paper, unless the run's recipe turned CutMix off."""
    if stored_keys.get("cutmix_alpha") == 0 or stored_keys.get("mix_prob") == 0:
        return []
    return [CUTMIX]


def _require_no_flip(average_flips: bool) -> None:
    if average_flips:
        raise UserError("`average_flips` applies to segmenters.")


class ClassificationTask(SupervisedTask):
    head = Head(auto_class="AutoModelForImageClassification", fields=("pooling",))
    options_class = ClassificationOptions
    other_scores = ("loss", "top5_accuracy")
    card = CardSection(
        pipeline_tag="image-classification",
        purpose="that classifies images",
        scores=titles_of("accuracy"),
        citations=_citations,
    )

    def set_up(self, settings: Settings[ClassificationOptions], args: TrainingArguments) -> Setup:
        options = settings.task
        data = load_labelled(settings.data)
        model, inherited = build_model(settings, self.head, data.class_names)
        if model.config.problem_type != "single_label_classification":
            model.config.problem_type = None  # the data has one label per image, whatever the source was trained on
        crop_size = options.collator.crop_size
        processor = framing_processor(options.framing, crop_size, model.config, inherited)
        require_whole_patch(crop_size or model.config.image_size, model.config)
        collator = replace(options.collator, num_labels=len(data.class_names), image_processor=processor)
        return Setup(data, model, collator)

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
        self.add_pictures(review, model, processor, loaded.rows["eval"])
        return Scored(results, self.main_score, scorer.log.counts, review)

    def add_pictures(self, review: Review, model: ModelSource, processor: LocalityImageProcessor, rows: Rows) -> None:
        review.collages = classify_patches(model, processor, rows)

    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[LabelPrediction]:
        _require_no_flip(options.average_flips)
        if options.input_size:
            processor = at_size(processor, checked_size("input_size", options.input_size))
        return predict_labels(model, processor, rows, options)

    def prediction_writer(self, config: PreTrainedConfig, options: PredictionOptions) -> LabelWriter:
        return LabelWriter(min(options.top_k, config.num_labels))
