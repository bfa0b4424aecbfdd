"""Predicts the masks of photos, and writes them as files."""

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
from ...models import LocalityImageProcessor, as_pair
from ...reports.overlays import PALETTE, class_color, overlay, with_legend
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
        class_names: The classes' names, by id.
        photo: The photo as a (height, width, 3) uint8 array.
    """

    name: str
    mask: np.ndarray
    class_names: list[str]
    photo: np.ndarray

    def overlay(self, legend: bool = True) -> Image.Image:
        """Return the photo with each class's colour laid over it, and a legend along its foot if there is room."""
        picture = overlay(self.photo, self.mask)
        if legend:
            ids = np.flatnonzero(np.bincount(self.mask.ravel())).tolist()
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
            (stage / MASKS_FOLDER / stem).parent.mkdir(parents=True)
            (stage / OVERLAYS_FOLDER / stem).parent.mkdir(parents=True)
            mask = Image.fromarray(prediction.mask)
            if prediction.mask.dtype == np.uint8:
                mask.putpalette(PALETTE.tobytes())  # viewers show it in colour, and the values stay class ids
            mask.save(stage / MASKS_FOLDER / f"{stem}.png")
            prediction.overlay().save(stage / OVERLAYS_FOLDER / f"{stem}.jpg", quality=90)
    return output.path
