"""Predicts the masks of photos, and writes them as files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from transformers import PreTrainedModel

from ...analysis.protocols.tiling import segment, top_probability
from ...backbones.spec import label_names
from ...core.devices import evaluating, precision, to_model
from ...core.errors import some
from ...core.files import CONFIDENCE_FOLDER, LABELS_FILE, LEGEND_FILE, MASKS_FOLDER, OVERLAYS_FOLDER, REGIONS_FILE
from ...data.decoding.masks import count_values
from ...data.records import background_id, clean_name, distinct_names
from ...data.rows import Row
from ...models import LocalityImageProcessor, as_pair
from ...reports.overlays import PALETTE, class_color, overlay, with_legend
from ...transforms.processors import as_photo
from ..framing import require_patches
from ..polygons import POLYGON_WRITERS, class_boxes
from ..prediction_folder import PredictionWriter, Table
from ..task import PredictionOptions

_SURE = 0.9  # the confidence from which a pixel adds no doubt
_SMALLEST_SHARE = 0.001  # of a photo, so that a few unsure pixels in an empty one are little doubt


@dataclass(frozen=True, eq=False)
class MaskPrediction:
    """The classes of one photo's pixels.

    Attributes:
        name: The photo's file name, or its place in the input.
        mask: (height, width) class ids at the photo's own size: uint8, or uint16 above 256 classes.
        class_names: The classes' names, by id.
        photo: The photo as a (height, width, 3) uint8 array.
        confidence: The winning class's probability, as a (height, width) float32 array. `predict` always gives it.
    """

    name: str
    mask: np.ndarray
    class_names: list[str]
    photo: np.ndarray
    confidence: np.ndarray | None = None

    @property
    def doubt(self) -> float:
        """The share of unsure pixels, from 0 to 1. The sure pixels of the largest class do not count towards it."""
        assert self.confidence is not None
        counts = count_values(self.mask)
        is_unsure = self.confidence < _SURE
        is_counted = is_unsure | (self.mask != max(counts, key=counts.__getitem__))
        return float(is_unsure.sum() / max(is_counted.sum(), _SMALLEST_SHARE * self.mask.size))

    def overlay(self, legend: bool = True) -> Image.Image:
        """Return the photo tinted by class, apart from the background, and a legend along its foot if there is room."""
        picture = overlay(self.photo, self.mask, self.class_names)
        if legend:
            ids = count_values(self.mask)
            strip = with_legend(Image.new("RGB", (picture.width, 0)), self.class_names, ids)
            if 0 < strip.height <= picture.height / 3:
                picture.paste(strip, (0, picture.height - strip.height), mask=Image.new("L", strip.size, 215))
        return picture

    def __repr__(self) -> str:
        counts = np.bincount(self.mask.ravel())
        largest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        shares = [f"{self.class_names[index]} {counts[index] / self.mask.size:.0%}" for index in largest_first]
        height, width = self.mask.shape
        return f"MaskPrediction({self.name!r}, {width}x{height}: {some(shares)})"

    def _repr_png_(self) -> bytes | None:
        picture = self.overlay()
        picture.thumbnail((800, 800))  # the picture is stored in the notebook's file
        return picture._repr_png_()


def predict_masks(
    model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
) -> Iterator[MaskPrediction]:
    names = label_names(model.config)
    tile_size = None if options.tile_size is None else as_pair(options.tile_size)
    for row in rows:
        with evaluating(model), precision(model, options.bf16):
            if "image" in row:
                mask, confidence, logits = segment(
                    model, processor, row["image"], tile_size, options.average_flips, with_confidence=True
                )
                photo = row["image"].permute(1, 2, 0).numpy()
            else:
                pixel_values = row["pixel_values"][None]
                require_patches(pixel_values, model.config)
                logits = model(pixel_values=to_model(pixel_values, model)).logits[0]
                mask = logits.argmax(0).cpu()
                confidence = top_probability(logits).cpu()
                photo = as_photo(pixel_values[0], processor)
        del logits  # they would stay in memory while the next photo's are computed
        ids = mask.numpy().astype(np.uint8 if len(names) <= 256 else np.uint16)
        yield MaskPrediction(row["name"], ids, names, photo, np.asarray(confidence))


def _region_rows(prediction: MaskPrediction) -> Iterator[list[object]]:
    """Yield a row for each set of connected pixels of one class, except of the background."""
    assert prediction.confidence is not None
    background = background_id(prediction.class_names)
    for class_id, rows, columns in class_boxes(prediction.mask):
        if class_id == background:
            continue
        inside = prediction.mask[rows, columns] == class_id
        regions, _ = ndimage.label(inside, np.ones((3, 3)))  # a thin line's pixels may touch only at their corners
        areas = np.bincount(regions[inside])
        confidences = np.bincount(regions[inside], prediction.confidence[rows, columns][inside])
        for number, (y, x) in enumerate(ndimage.find_objects(regions), 1):
            box = [columns.start + x.start, rows.start + y.start, x.stop - x.start, y.stop - y.start]
            confidence = round(confidences[number] / areas[number], 6)
            yield [prediction.name, prediction.class_names[class_id], areas[number], *box, confidence]


def _photo_row(prediction: MaskPrediction) -> list[object]:
    assert prediction.confidence is not None
    row: list[object] = [prediction.name, round(float(prediction.confidence.mean()), 6), round(prediction.doubt, 6)]
    counts = count_values(prediction.mask)
    for class_id in range(len(prediction.class_names)):
        pixels = counts.get(class_id, 0)
        row += [pixels, round(pixels / prediction.mask.size, 6)]
    return row


class MaskWriter(PredictionWriter):
    """Writes each photo's mask and overlay, the legend, the tables of photos and regions, and what the options add."""

    def __init__(self, class_names: Sequence[str], options: PredictionOptions) -> None:
        names = distinct_names(map(clean_name, class_names))
        header = ["file", "mean_confidence", "doubt"]
        for name in names:
            header += [f"pixels_{name}", f"share_{name}"]
        self._photos = Table(LABELS_FILE, header)
        self._regions = Table(REGIONS_FILE, ("file", "label", "area", "x", "y", "width", "height", "confidence"))
        legend = [(index, name, class_color(index)) for index, name in enumerate(class_names)]
        self.shared_files = [self._photos, self._regions, Table(LEGEND_FILE, ("id", "label", "color"), legend)]
        self.photo_files = [f"{MASKS_FOLDER}/**/*.png", f"{OVERLAYS_FOLDER}/**/*.jpg"]
        self._saves_confidence = options.save_confidence
        if options.save_confidence:
            self.photo_files += [f"{CONFIDENCE_FOLDER}/**/*.png"]
        self._polygons = POLYGON_WRITERS[options.format](names) if options.format else None
        if self._polygons:
            self.shared_files = [*self.shared_files, *self._polygons.shared_files]
            self.photo_files += self._polygons.photo_files

    def add(self, prediction: MaskPrediction, stage: Path, stem: str) -> None:
        def path(folder: str, suffix: str) -> Path:
            (stage / folder / stem).parent.mkdir(parents=True, exist_ok=True)
            return stage / folder / f"{stem}{suffix}"

        mask = Image.fromarray(prediction.mask)
        if prediction.mask.dtype == np.uint8:
            mask.putpalette(PALETTE.tobytes())  # viewers show it in colour, and the values stay class ids
        mask.save(path(MASKS_FOLDER, ".png"))
        prediction.overlay().save(path(OVERLAYS_FOLDER, ".jpg"), quality=90)
        if self._saves_confidence:
            assert prediction.confidence is not None
            Image.fromarray(np.rint(255 * prediction.confidence).astype(np.uint8)).save(path(CONFIDENCE_FOLDER, ".png"))
        if self._polygons:
            self._polygons.add(stage, stem, prediction.photo, prediction.mask)
        self._photos.rows.append(_photo_row(prediction))
        self._regions.rows += _region_rows(prediction)
