"""Predicts the classes of images and where they are, and writes them as files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ...analysis.protocols.classification import is_regressor
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision, to_model
from ...core.errors import UserError, suggest
from ...core.files import HEATMAPS_FOLDER, LABELS_FILE
from ...data.inputs import Images
from ...data.records import clean_name, distinct_names, with_background
from ...data.rows import Row
from ...models import LocalityImageProcessor
from ...reports.formatting import html_table
from ...reports.overlays import heatmap_overlay
from ...transforms.processors import as_photo, with_fixed_size
from ..framing import require_patches
from ..polygons import POLYGON_WRITERS
from ..prediction_folder import PredictionWriter, Table
from ..task import PredictionOptions
from .evidence import Evidence

OUTLINE_LEVEL = 0.35  # of a heat map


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
    evidence: InitVar[Evidence | None] = None  # not a field, so that `asdict` and `==` see only the answer

    def __post_init__(self, evidence: Evidence | None) -> None:
        object.__setattr__(self, "evidence", evidence)

    def __reduce__(self) -> tuple[Any, ...]:
        return LabelPrediction, (self.name, self.labels, self.scores)  # a pickle must not hold the whole model

    def heatmap(self, label: str | int | None = None) -> np.ndarray:
        """Return where a class shows, as (height, width) floats from 0 to 1 at the photo's size.

        Args:
            label: A class's name or id. By default it is the likeliest class.
        """
        evidence: Evidence | None = vars(self)["evidence"]
        if evidence is None:
            raise UserError("A copy or a pickle of a prediction has no heat maps. Ask the original for them.")
        if label is None or label == self.labels[0]:  # two classes may share a name
            return evidence.heatmap(evidence.likeliest)
        names = label_names(evidence.model.config)
        if label not in names and label not in range(len(names)):
            raise UserError(f"{label!r} is not one of this model's {len(names)} classes.{suggest(str(label), names)}")
        return evidence.heatmap(names.index(label) if isinstance(label, str) else int(label))

    def _repr_html_(self) -> str:
        return html_table(("Label", "Score"), zip(self.labels, self.scores, strict=True), self.name)


def predict_labels(
    model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
) -> Iterator[LabelPrediction]:
    processor = with_fixed_size(processor, model.config.image_size)
    if not (options.save_heatmaps or options.format):
        yield from _predict(model, processor, rows, options)
        return
    for row in rows:  # one at a time, because a batch of whole photos could fill the memory
        [prediction] = _predict(model, processor, [row], options)
        photo = row["image"].permute(1, 2, 0).numpy() if "image" in row else as_photo(row["pixel_values"], processor)
        vars(prediction)["evidence"].picture = photo, prediction.heatmap()
        yield prediction


def _predict(
    model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
) -> Iterator[LabelPrediction]:
    config = model.config
    for batch in Images(iter(rows)).batches(lambda: processor, options.batch_size):
        require_patches(batch.pixel_values, config)
        with evaluating(model), precision(model, options.bf16):
            outputs = model(pixel_values=to_model(batch.pixel_values, model))
        scores = outputs.logits.float()
        if config.problem_type == "multi_label_classification":
            scores = scores.sigmoid()
        elif not is_regressor(config):
            scores = scores.softmax(1)
        best = scores.topk(min(options.top_k, config.num_labels))
        for index, (pixels, size) in enumerate(zip(batch.pixel_values, batch.sizes, strict=True)):
            if size is not None:
                pixels = torch.from_numpy(as_photo(pixels, processor)).permute(2, 0, 1)
            ids = best.indices[index].tolist()
            maps = outputs.heatmaps[index].float().cpu() if "heatmaps" in outputs else None
            evidence = Evidence(model, processor, pixels, size, ids[0], maps)
            labels = [config.id2label[class_id] for class_id in ids]
            yield LabelPrediction(batch.names[index], labels, best.values[index].tolist(), evidence)


class LabelWriter(PredictionWriter):
    """Writes `predictions.csv`, and the heat maps and outlines that the options ask for.

    The table has the columns `file, label, score`, then `label_2, score_2` and so on.
    """

    main_file = LABELS_FILE

    def __init__(self, class_names: Sequence[str], options: PredictionOptions) -> None:
        header = ["file", "label", "score"]
        for rank in range(2, min(options.top_k, len(class_names)) + 1):
            header += [f"label_{rank}", f"score_{rank}"]
        self._table = Table(LABELS_FILE, header)
        self.shared_files = [self._table]
        self._saves_heatmaps = options.save_heatmaps
        self.photo_files = [f"{HEATMAPS_FOLDER}/**/*.jpg"] if options.save_heatmaps else []
        self._polygons = None
        if options.format:
            names = distinct_names(map(clean_name, class_names))
            mask_names = with_background(names)
            self._mask_ids = [mask_names.index(name) if name in mask_names else 0 for name in names]
            self._polygons = POLYGON_WRITERS[options.format](mask_names)
            self.shared_files = [self._table, *self._polygons.shared_files]
            self.photo_files += self._polygons.photo_files

    def add(self, prediction: LabelPrediction, stage: Path, stem: str) -> None:
        if self._saves_heatmaps or self._polygons:
            self._add_pictures(vars(prediction)["evidence"], stage, stem)
        row: list[object] = [prediction.name]
        for label, score in zip(prediction.labels, prediction.scores, strict=True):
            row += [label, round(score, 6)]
        self._table.rows.append(row)

    def _add_pictures(self, evidence: Evidence, stage: Path, stem: str) -> None:
        if evidence.picture is None:
            raise UserError("Predicting began without keeping the photos. Give `predict` the options of `save` too.")
        photo, heatmap = evidence.picture
        if self._saves_heatmaps:
            path = stage / HEATMAPS_FOLDER / f"{stem}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            heatmap_overlay(photo, heatmap).save(path, quality=90)
        if self._polygons:
            mask = (heatmap > OUTLINE_LEVEL) * np.uint16(self._mask_ids[evidence.likeliest])
            self._polygons.add(stage, stem, photo, mask)
