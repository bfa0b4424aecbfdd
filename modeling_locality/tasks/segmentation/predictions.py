"""A segmenter's predictions, and their files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import PreTrainedModel

from ...backbones.spec import label_names
from ...core.devices import evaluating, precision, to_model
from ...core.errors import some
from ...core.files import LEGEND_FILE, MASKS_FOLDER, OVERLAYS_FOLDER
from ...core.locations import take_stem
from ...core.output_folder import OutputFolder
from ...core.storage import write_csv
from ...data.rows import Row
from ...models import LocalityImageProcessor
from ...models.configuration_base import as_pair
from ...reports.formatting import png_bytes
from ...reports.overlays import class_color, draw_legend_inside, mask_image, overlay
from ...transforms.processors import as_photo
from ..framing import require_patches
from ..task import PredictionOptions
from .tiling import segment


@dataclass(frozen=True, eq=False)
class MaskPrediction:
    """The classes of one photo's pixels.

    Attributes:
        name: The photo's file name, or its place in the input.
        mask: (height, width) class ids at the photo's own size: uint8, or uint16 above 256 classes.
        class_names: By id.
        photo: (height, width, 3) uint8.
    """

    name: str
    mask: np.ndarray
    class_names: list[str]
    photo: np.ndarray

    def overlay(self, legend: bool = True) -> Image.Image:
        """Return the photo with each class's colour laid over it, and a legend along its foot if there is room."""
        picture = overlay(self.photo, self.mask)
        if legend:
            draw_legend_inside(picture, self.class_names, np.flatnonzero(np.bincount(self.mask.ravel())).tolist())
        return picture

    def __repr__(self) -> str:
        counts = np.bincount(self.mask.ravel())
        largest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        shares = [f"{self.class_names[index]} {counts[index] / self.mask.size:.0%}" for index in largest_first]
        height, width = self.mask.shape
        return f"MaskPrediction({self.name!r}, {width}x{height}: {some(shares)})"

    def _repr_png_(self) -> bytes:
        return png_bytes(self.overlay())


def predict_masks(
    model: PreTrainedModel, processor: LocalityImageProcessor, rows: Iterable[Row], options: PredictionOptions
) -> Iterator[MaskPrediction]:
    names = label_names(model.config)
    tile_size = None if options.tile_size is None else as_pair(options.tile_size)
    for row in rows:
        with evaluating(model), precision(model, options.bf16):
            if "image" in row:
                mask, _ = segment(model, processor, row["image"], tile_size, options.average_flips)
                photo = row["image"].permute(1, 2, 0).numpy()
            else:
                pixel_values = row["pixel_values"][None]
                require_patches(pixel_values, model.config)
                mask = model(pixel_values=to_model(pixel_values, model)).logits[0].argmax(0).cpu()
                photo = as_photo(pixel_values[0], processor)
        ids = mask.numpy().astype(np.uint8 if len(names) <= 256 else np.uint16)
        yield MaskPrediction(row["name"], ids, names, photo)


def write_masks(predictions: Iterable[MaskPrediction], class_names: Sequence[str], output: OutputFolder) -> Path:
    """Write `masks/NAME.png` of class ids and `overlays/NAME.jpg`, at each photo's own size, with `legend.csv`."""
    output.require_free(LEGEND_FILE, f"{MASKS_FOLDER}/**/*.png", f"{OVERLAYS_FOLDER}/**/*.jpg")
    legend = [(index, name, class_color(index)) for index, name in enumerate(class_names)]
    with output.writing("the legend") as stage:
        write_csv(stage / LEGEND_FILE, ("id", "label", "color"), legend)
    taken: set[str] = set()
    for prediction in predictions:
        stem = take_stem(prediction.name, taken)
        with output.writing(f"the mask of {prediction.name}") as stage:
            mask_path, overlay_path = stage / MASKS_FOLDER / f"{stem}.png", stage / OVERLAYS_FOLDER / f"{stem}.jpg"
            for path in (mask_path, overlay_path):
                path.parent.mkdir(parents=True)
            mask_image(prediction.mask).save(mask_path)
            prediction.overlay().save(overlay_path, quality=90)
    return output.path
