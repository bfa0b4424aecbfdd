"""Suggests which photos to label next."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from ..analysis.features.coverage import choose, coverage, sample_patches
from ..analysis.features.disk_cache import DiskCache, digest
from ..analysis.features.frames import WholePhotos
from ..analysis.features.patches import PatchHook
from ..backbones.hooks import HookedModel
from ..backbones.loading import ModelSource, announce, open_backbone
from ..core.errors import UserError
from ..core.files import SUGGESTED_FILE, SUGGESTED_SHEET_FILE
from ..core.options import Options, Size, coerce, parse_options
from ..core.output_folder import OutputFolder
from ..core.progress import progress
from ..core.spool import Spooled
from ..core.storage import write_csv
from ..data.inputs import ImageInput, Images, find_images
from ..data.options import DataOptions
from ..data.rows import Decoder, ImageRows
from ..data.unlabeled import labelled_records, mask_files
from ..reports.contact_sheet import CELL, draw_sheet
from ..transforms.photos import Intensity
from . import NOT_FOR_SUGGESTING
from .in_memory import data_location

_MAX_ON_SHEET = 100


@dataclass(kw_only=True, frozen=True)
class SuggestOptions(Options):
    """How `suggest` runs the model.

    Attributes:
        input_size: The shorter side, or height and width, to run at. By default 224, or the model's fixed size.
        device: By default the accelerator, if there is one.
    """

    input_size: Size | None = None
    device: str | None = None


class _Photo(NamedTuple):
    place: Path | int  # its file, or its index in the input
    name: str
    digest: str
    patches: Tensor  # (patches, width)
    thumbnail: Image.Image | None


class _PhotoReader:
    """Computes photos' patch features, or reads them from the disk cache."""

    def __init__(self, model: ModelSource, options: SuggestOptions) -> None:
        announce(model, None if isinstance(model, nn.Module) else options.device)
        pretrained, self.backbone = open_backbone(model, device=options.device)
        self.processor = pretrained.stored_processor
        self.resize = WholePhotos(pretrained, self.backbone, options.input_size or self.backbone.fixed_size or 224)
        self.cache = DiskCache(self.backbone.encoder, self._compute, "patches")

    def _compute(self, pixel_values: Tensor) -> list[Tensor]:
        hook = PatchHook(self.backbone)
        HookedModel(self.backbone, [hook])(pixel_values)
        return [hook.features().flatten(0, 2)]

    def __call__(self, images: Images) -> Iterator[_Photo]:
        for row in progress(images, "Running the model", images.count):
            thumbnail = None
            if "image" in row:
                pixel_values = self.resize(row["image"])
                thumbnail = ImageOps.contain(Image.fromarray(row["image"].permute(1, 2, 0).numpy()), (CELL, CELL))
            else:
                pixel_values = row["pixel_values"][None]
            [patches] = self.cache(pixel_values)
            yield _Photo(row["place"], row["name"], digest(pixel_values), patches, thumbnail)


def suggest(
    model: ModelSource,
    images: ImageInput,
    *,
    count: int = 10,
    data: Any = None,
    output_dir: str | os.PathLike | None = None,
    **options: Any,
) -> list[Path | int]:
    """Return the photos to label next, best first, as `locality suggest` does.

    They are the photos whose patch features best cover those of all the photos.

    Args:
        model: Anything that `analyze` takes, such as `facebook/dinov2-small`.
        images: A Hub id, folder or zip; a list of images (PIL, path, or a height x width x channels array); a
            Dataset; or ready `pixel_values`.
        count: How many photos to suggest.
        data: What is labelled so far, in any layout that `train` reads. Those photos are skipped, and the
            suggestions cover what they do not.
        output_dir: Also write `suggested.csv` and a sheet of the photos here.
        options: `input_size`, `device`, and the flags that say how to read data.

    Returns:
        The photos' paths, or their indices in `images` where they have none.
    """
    count = coerce("count", count, int)
    if count < 1:
        raise UserError(f"`count` must be at least 1; got {count}.")
    if images is None:
        raise UserError("`images` is None.")
    settings, data_options = parse_options(options, SuggestOptions, DataOptions, omit=NOT_FOR_SUGGESTING)
    output = None if output_dir is None else OutputFolder(output_dir)
    if output:
        output.require_free(SUGGESTED_FILE, SUGGESTED_SHEET_FILE)
    read = _PhotoReader(model, settings)
    reading = replace(data_options, label_column=None)  # that column is in `data`
    found = find_images(images, part="all", trained=Intensity.of(read.processor), options=reading)
    found = found.for_model(read.processor)
    if found.count is not None:
        _require_enough(count, found.count, "photos")

    labelled: Iterable[_Photo] = []
    masks: set[Path] = set()
    if data is not None:
        location = coerce("data", data_location(data), str)
        records = labelled_records(replace(data_options, data=location, eval_split=None, streaming=False))
        rows = ImageRows(records, Decoder(ignore_exif=data_options.ignore_exif, intensity=found.intensity))
        labelled = Spooled(read(Images(rows)))
        masks = mask_files(records)
    skipped = {photo.digest for photo in labelled}

    def is_unlabelled(photo: _Photo) -> bool:
        is_a_mask = isinstance(photo.place, Path) and photo.place.resolve() in masks
        return photo.digest not in skipped and not is_a_mask

    photos = Spooled(filter(is_unlabelled, read(found)))
    _require_enough(count, len(photos), "unlabelled photos" if skipped else "photos")

    picks = _choose(photos, labelled, count)
    if output:
        _write(picks, output)
    return [photo.place for photo, _ in picks]


def _require_enough(count: int, available: int, what: str) -> None:
    if not available:
        raise UserError(f"There are no {what} to choose from.")
    if count > available:
        raise UserError(
            f"`count` is {count}, but there are only {available} {what}. Give `--count {available}` or less."
        )


def _choose(photos: Spooled[_Photo], labelled: Iterable[_Photo], count: int) -> list[tuple[_Photo, float]]:
    """Return the best photos in order, each with the mean coverage once it is added."""
    sample = sample_patches(photo.patches for photo in photos)
    covered = torch.full((len(sample),), -1.0)
    for photo in labelled:
        covered = torch.maximum(covered, coverage(photo.patches, sample))
    coverages = torch.empty(len(photos), len(sample))
    for index, photo in enumerate(photos):
        coverages[index] = coverage(photo.patches, sample)
    totals = dict(choose(coverages, covered, count))
    chosen = {index: photo for index, photo in enumerate(photos) if index in totals}
    return [(chosen[index], total) for index, total in totals.items()]


def _write(picks: Sequence[tuple[_Photo, float]], output: OutputFolder) -> None:
    rows = []
    cells = []
    for rank, (photo, total) in enumerate(picks, 1):
        file = str(photo.place) if isinstance(photo.place, Path) else photo.name
        rows.append((rank, file, round(total, 4)))
        if photo.thumbnail and rank <= _MAX_ON_SHEET:
            cells.append((photo.thumbnail, f"{rank}. {photo.name[-38:]}"))
    with output.writing("the suggestions") as stage:
        write_csv(stage / SUGGESTED_FILE, ("rank", "file", "coverage"), rows)
        if cells:
            draw_sheet(cells).save(stage / SUGGESTED_SHEET_FILE, quality=90)
