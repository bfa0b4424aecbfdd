"""Predicts the classes of images, and writes them as a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from ...analysis.protocols.classification import is_regressor
from ...core.devices import evaluating, precision, to_model
from ...core.files import LABELS_FILE
from ...data.inputs import Images
from ...data.rows import Row
from ...models import LocalityImageProcessor
from ...reports.formatting import html_table
from ...transforms.processors import with_fixed_size
from ..framing import require_patches
from ..prediction_folder import PredictionWriter, Table
from ..task import PredictionOptions


@dataclass(frozen=True)
class LabelPrediction:
    """The likeliest classes of one image.

    Attributes:
        name: The image's file name, or its place in the input.
        labels: The classes' names, likeliest first.
        scores: Their probabilities, or a regression model's outputs.
    """

    name: str
    labels: list[str]
    scores: list[float]

    def _repr_html_(self) -> str:
        return html_table(("Label", "Score"), zip(self.labels, self.scores, strict=True), self.name)


def predict_labels(
    model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
) -> Iterator[LabelPrediction]:
    config = model.config
    fixed_size_processor = with_fixed_size(processor, config.image_size)
    for batch in Images(iter(rows)).batches(lambda: fixed_size_processor, options.batch_size):
        require_patches(batch.pixel_values, config)
        with evaluating(model), precision(model, options.bf16):
            outputs = model(pixel_values=to_model(batch.pixel_values, model)).logits.float()
        if config.problem_type == "multi_label_classification":
            outputs = outputs.sigmoid()
        elif not is_regressor(config):
            outputs = outputs.softmax(1)
        best = outputs.topk(min(options.top_k, config.num_labels))
        for name, scores, ids in zip(batch.names, best.values.tolist(), best.indices.tolist(), strict=True):
            yield LabelPrediction(name, [config.id2label[index] for index in ids], scores)


class LabelWriter(PredictionWriter):
    """Writes `predictions.csv`, with the columns `file, label, score`, then `label_2, score_2` and so on."""

    main_file = LABELS_FILE

    def __init__(self, top_k: int) -> None:
        header = ["file", "label", "score"]
        for rank in range(2, top_k + 1):
            header += [f"label_{rank}", f"score_{rank}"]
        self._table = Table(LABELS_FILE, header)
        self.shared_files = [self._table]

    def add(self, prediction: LabelPrediction, stage: Path, stem: str) -> None:
        row: list[object] = [prediction.name]
        for label, score in zip(prediction.labels, prediction.scores, strict=True):
            row += [label, round(score, 6)]
        self._table.rows.append(row)
