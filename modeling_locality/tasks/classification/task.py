"""Classification as a task."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel

from ...backbones.conversion import Head
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision
from ...core.errors import UserError
from ...core.output_folder import OutputFolder
from ...core.progress import batched, progress
from ...core.storage import Json
from ...core.validation import checked_size
from ...data.decoding.photos import Intensity
from ...data.loading import Trained, load_labelled
from ...data.options import DataOptions, MaskOptions, require_no_mask_options
from ...data.rows import Row
from ...metrics.titles import titles_of
from ...models import LocalityImageProcessor
from ...protocols.options import EvaluationOptions
from ...reports.card import CardSection
from ...reports.citations import Citation
from ...transforms.processors import at_size
from ..building import build_model
from ..framing import CropFraming, framing_processor, require_whole_patch
from ..task import PredictionOptions, Settings, Setup, SupervisedTask
from .collator import CutMixCollator
from .predictions import LabelPrediction, predict_labels, write_labels
from .scorer import ClassificationScorer


def _citations(recipe: Json) -> list[Citation]:
    if not all(recipe.get(name, getattr(CutMixCollator, name)) for name in ("cutmix_alpha", "mix_prob")):
        return []
    title = "Inducing Spatial Locality in Vision Transformers through the Training Protocol"
    return [Citation("CutMix and locality", title, "2605.16390")]


def _require_no_flip(average_flips: bool) -> None:
    if average_flips:
        raise UserError("`average_flips` applies to segmenters.")


class ClassificationTask(SupervisedTask):
    head = Head(auto_class="AutoModelForImageClassification", fields=("pooling",))
    option_classes = (CutMixCollator, CropFraming)
    other_scores = ("loss", "top5_accuracy")
    card = CardSection(
        pipeline_tag="image-classification",
        purpose="that classifies images",
        scores=titles_of("accuracy"),
        citations=_citations,
    )

    def set_up(self, settings: Settings) -> Setup:
        data = load_labelled(settings.data_options())
        model, inherited = build_model(settings, self.head, data.class_names)
        if model.config.problem_type != "single_label_classification":
            model.config.problem_type = None  # the data has one label per image, whatever the source trained on
        processor = framing_processor(settings, model.config, inherited)
        require_whole_patch(settings["crop_size"] or model.config.image_size, model.config)
        collator = CutMixCollator(len(data.class_names), image_processor=processor, **settings.given(CutMixCollator))
        return Setup(data, model, collator)

    def evaluate(
        self,
        model: PreTrainedModel,
        processor: LocalityImageProcessor,
        data: DataOptions,
        masks: MaskOptions,
        options: EvaluationOptions,
    ) -> Json:
        require_no_mask_options(masks, "a classifier")
        _require_no_flip(options.average_flips)
        names = label_names(model.config)
        loaded = load_labelled(
            data, with_train=False, trained=Trained(intensity=Intensity.of(processor), classes=names)
        )
        if options.input_size:
            processor = at_size(processor, checked_size("input_size", options.input_size))
        collator, scorer = CutMixCollator(len(names), image_processor=processor), ClassificationScorer(processor)
        with evaluating(model), precision(model, options.bf16):
            for rows in batched(map(collator.shrunk, progress(loaded.rows["eval"], "Scoring")), options.batch_size):
                scorer.add(model, collator.scoring_batch(rows))
        results = scorer.compute() | {"split": loaded.eval_name, "protocol": "accuracy"}
        return results | {"review": scorer.review(model.config, results)}

    def predict(
        self, model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
    ) -> Iterator[LabelPrediction]:
        _require_no_flip(options.average_flips)
        if options.input_size:
            processor = at_size(processor, checked_size("input_size", options.input_size))
        return predict_labels(model, processor, rows, options)

    def write_predictions(
        self, predictions: Iterable[LabelPrediction], config: PreTrainedConfig, output: OutputFolder
    ) -> Path:
        return write_labels(predictions, output)
