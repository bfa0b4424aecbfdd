"""COCO JSON with polygons or run-length masks: one file for each split, or one in all."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import UserError, blaming_input
from ...core.storage import Json, read_json
from ..classes.class_files import require_distinct
from ..decoding.photos import photo_size
from ..decoding.shapes import (
    Shape,
    blank_mask,
    naming,
    paint_smaller_on_top,
    polygon_shape,
    require_few_shapes,
    run_length_shape,
)
from ..options import DataOptions
from ..records import (
    Drawing,
    Record,
    Source,
    distinct_names,
    is_background,
    role_in,
    shapes_source,
    split_role,
    stored_name,
)
from .listing import Listing, Parts, photos_left_out, shown, stem
from .other_exports import boxes_only
from .photo_finder import PhotoFinder, not_found

MAX_JSON_BYTES = 2**30
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info", "panoptic_", "stuff_")  # beside COCO's `instances_`
_LIKE_LABELS = re.compile("coco|instances|annotation|label|train|val|test", re.IGNORECASE)


@dataclass(frozen=True)
class CocoShapes(Drawing):
    size: tuple[int, int] | None  # (width, height), if the file gives it
    photo: str
    ignore_exif: bool
    shapes: Sequence[tuple[int, Any]]  # class ids and `segmentation` fields

    def draw(self, by_color: bool) -> np.ndarray:
        size = self.size or photo_size(self.photo, self.photo, self.ignore_exif)
        with naming(self.name):
            require_few_shapes(len(self.shapes))
            mask = blank_mask(size, max((value for value, _ in self.shapes), default=0))
            return paint_smaller_on_top(mask, [(value, _shape(outline, size)) for value, outline in self.shapes])


def _has_outline(segmentation: object) -> bool:
    return isinstance(segmentation, dict | list) and any(part != [] for part in segmentation)


def _shape(segmentation: Any, size: tuple[int, int]) -> Shape | None:
    if not _has_outline(segmentation):
        raise UserError("an object has a box but no outline")
    if isinstance(segmentation, dict):
        return run_length_shape(segmentation, size)
    is_one_outline = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
    return polygon_shape([segmentation] if is_one_outline else segmentation, size)


def _read_files(listing: Listing) -> dict[Parts, Json]:
    stems = {stem(parts) for parts in listing.images()}
    candidates = [parts for parts in listing.with_suffix([".json"]) if stem(parts) not in stems]
    if any(parts[-1].startswith("instances_") for parts in candidates):
        candidates = [parts for parts in candidates if not parts[-1].startswith(_OTHER_TASKS)]
    files = {}
    for parts in candidates:
        path = Path(listing.path(parts))
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES // 2**20} MiB. Split it into several.")
            content = read_json(path)
        except UserError:
            if _LIKE_LABELS.search(parts[-1]):
                raise
            continue
        if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
            files[parts] = content
    return files


def _category_names(content: Json) -> dict[str, str]:
    """Return the names by id, without a parent that only groups the others, as Roboflow's first category does."""
    categories = sorted(content["categories"], key=lambda category: int(category["id"]))
    require_distinct([str(category["id"]) for category in categories], "It", "category ids")
    used = {str(annotation["category_id"]) for annotation in content["annotations"]}
    parents = {category.get("supercategory") for category in categories}

    def is_unused_parent(category: Json) -> bool:
        is_parent = category["name"] in parents and category.get("supercategory") != category["name"]
        return is_parent and str(category["id"]) not in used

    kept = [category for category in categories if not is_unused_parent(category)]
    names = distinct_names(stored_name(category["name"], "`categories`") for category in kept)
    unknown = used - {str(category["id"]) for category in kept}
    if unknown:
        raise UserError(f"The category id {min(unknown)} is used but not listed under `categories`.")
    return {str(category["id"]): name for category, name in zip(kept, names, strict=True)}


def _file_split(parts: Parts) -> str | None:
    return role_in([*re.split(r"[-_. ]", stem(parts)), *reversed(parts[:-1])])


class _Reader:
    def __init__(self, listing: Listing, ignore_exif: bool) -> None:
        self.listing, self.ignore_exif = listing, ignore_exif
        self.images = listing.images()
        self.everywhere = PhotoFinder(self.images)
        self.ids = {"background": 0}
        self.splits: dict[str, dict[Parts, Record]] = defaultdict(dict)
        self.bad_files: list[str] = []
        self.notices: list[str] = []

    def _shapes_by_image(self, content: Json) -> Mapping[str, list[tuple[int, Any]]]:
        # Each file may number the categories in its own way.
        values = {
            key: 0 if is_background(name) else self.ids.setdefault(name, len(self.ids))
            for key, name in _category_names(content).items()
        }
        require_distinct([str(image["id"]) for image in content["images"]], "It", "image ids")
        shapes: dict[str, list[tuple[int, Any]]] = {str(image["id"]): [] for image in content["images"]}
        for annotation in content["annotations"]:
            key = str(annotation["image_id"])
            if key not in shapes:
                raise UserError(f"The image id {key} is used but not listed under `images`.")
            shapes[key].append((values[str(annotation["category_id"])], annotation.get("segmentation")))
        return shapes

    def add(self, file: Parts, content: Json) -> None:
        beside = [parts for parts in self.images if parts[: len(file) - 1] == file[:-1]]
        finder = PhotoFinder(beside) if 0 < len(beside) < len(self.images) else self.everywhere
        file_split, shapes = _file_split(file), self._shapes_by_image(content)
        matches = [finder.find(str(image["file_name"]), file_split) for image in content["images"]]
        if not any(matches):
            self.notices.append(f"None of the photos of {shown(file)} is here, so it is left out.")
            return
        elsewhere = set() if file_split else {parts for name in self.splits for parts in self.splits[name]}
        if len(self.splits) > 1 and elsewhere >= {found[0] for found in matches if found}:
            self.notices.append(f"{shown(file)} repeats the photos of the splits' own files, so it is left out.")
            return
        for image, found in zip(content["images"], matches, strict=True):
            if len(found) != 1:
                self.bad_files.append(f"{shown(file)}: {not_found(image['file_name'], found)}")
                continue
            photo = found[0]
            records = self.splits[file_split or role_in(photo[:-1]) or "train"]
            if photo in records:
                raise UserError(f"{shown(photo)} is listed twice for one split. Keep one entry, or name one file.")
            size = (int(image["width"]), int(image["height"])) if image.get("width") and image.get("height") else None
            name = f"{shown(photo)} in {shown(file)}"
            drawing = CocoShapes(name, size, self.listing.path(photo), self.ignore_exif, shapes[str(image["id"])])
            records[photo] = self.listing.record(photo, mask=drawing)


def read_coco(listing: Listing, options: DataOptions) -> Source | None:
    """Read the COCO files in a listing, or return None if it has none."""
    files = _read_files(listing)
    if not files:
        return None
    reader = _Reader(listing, options.ignore_exif)
    ranks = {"train": 0, "validation": 1, "test": 2, None: 3}
    has_outlines = False
    for file in sorted(files, key=lambda parts: ranks[split_role(_file_split(parts) or "")]):
        content = files[file]
        with (
            naming(shown(file)),
            blaming_input("not in COCO's format", KeyError, TypeError, ValueError, AttributeError),
        ):
            if any("segments_info" in annotation for annotation in content["annotations"]):
                raise UserError("This is COCO's panoptic format. Export instances, or semantic masks as PNG.")
            has_outlines |= any(_has_outline(each.get("segmentation")) for each in content["annotations"])
            if content["annotations"]:
                reader.add(file, content)
    if not has_outlines:
        raise UserError(boxes_only(shown(next(iter(files)))))
    if not reader.splits:
        raise UserError(f"{' '.join(reader.notices)} Give the folder that holds both the photos and the JSON.")
    splits = {name: [records[parts] for parts in sorted(records)] for name, records in reader.splits.items()}
    source = shapes_source("COCO JSON", splits, list(reader.ids))
    used = {parts for records in reader.splits.values() for parts in records}
    source.bad_files, source.notices = (
        reader.bad_files,
        reader.notices + photos_left_out(reader.images, used, "the JSON"),
    )
    return source
