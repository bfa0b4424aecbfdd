"""Reads COCO JSON with polygons or run-length masks, from one file or from one for each split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ...core.errors import UserError, blaming_input
from ...core.storage import read_json
from ..classes.class_files import require_distinct
from ..decoding import shapes
from ..decoding.photos import photo_size
from ..options import DataOptions
from ..records import Drawing, Record, Source, class_name, distinct_names, find_split_name, is_background, split_role
from .listing import FileFinder, Listing, Parts, not_found, photos_left_out, shown, stem, words_of
from .unused_labels import BOXES_ONLY

MAX_JSON_BYTES = 2**30
FORMAT_ERRORS = (TypeError, ValueError, AttributeError, LookupError, OverflowError)  # raised by JSON of another form
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info", "panoptic_", "stuff_")  # beside COCO's `instances_`
_LABEL_FILE_NAME = re.compile("coco|instances|annotation|label|train|val|test", re.IGNORECASE)


@dataclass(frozen=True)
class CocoShapes(Drawing):
    size: tuple[int, int] | None  # (width, height), if the file gives it
    photo: str
    ignore_exif: bool
    objects: Sequence[tuple[int, Any]]  # each object's class id and `segmentation` field

    def draw(self, by_color: bool) -> np.ndarray:
        size = self.size or photo_size(self.photo, self.photo, self.ignore_exif)
        with shapes.errors_in(self.name):
            shapes.require_few_shapes(len(self.objects))
            drawn = [(value, _shape(outline, size)) for value, outline in self.objects]
            if not any(isinstance(outline, dict) for _, outline in self.objects):
                shapes.require_pixel_coordinates(chain.from_iterable(outline for _, outline in self.objects))
            return shapes.paint(size, drawn)


def _has_outline(segmentation: object) -> bool:
    return isinstance(segmentation, dict | list) and any(part != [] for part in segmentation)


def _shape(segmentation: Any, size: tuple[int, int]) -> shapes.Shape | None:
    if not _has_outline(segmentation):
        raise UserError("an object has a box but no outline")
    if isinstance(segmentation, dict):
        return shapes.run_length_shape(segmentation, size)
    is_one_outline = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
    return shapes.polygon_shape([segmentation] if is_one_outline else segmentation, size)


def _read_files(listing: Listing) -> dict[Parts, dict[str, Any]]:
    """Return the contents of each COCO file. A broken JSON file is an error only if it is named like labels."""
    stems = {stem(parts) for parts in listing.images}
    candidates = [parts for parts in listing.with_suffix([".json"]) if stem(parts) not in stems]
    if any(parts[-1].startswith("instances_") for parts in candidates):
        candidates = [parts for parts in candidates if not parts[-1].startswith(_OTHER_TASKS)]
    files = {}
    for parts in candidates:
        path = listing.path(parts)
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES // 2**20} MiB. Split it into several.")
            content = read_json(path)
        except UserError:
            if _LABEL_FILE_NAME.search(parts[-1]):
                raise
            continue
        if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
            files[parts] = content
    return files


def _category_names(content: dict[str, Any]) -> dict[str, str]:
    """Return the names by category id, without unused parent categories, such as Roboflow's first one."""
    categories = sorted(content["categories"], key=lambda category: int(category["id"]))
    require_distinct([str(category["id"]) for category in categories], "It", "category ids")
    used = {str(annotation["category_id"]) for annotation in content["annotations"]}
    parents = {category.get("supercategory") for category in categories}
    names = {}
    for category in categories:
        is_parent = category["name"] in parents and category.get("supercategory") != category["name"]
        if not is_parent or str(category["id"]) in used:
            names[str(category["id"])] = class_name(category["name"], "`categories`")
    unknown = used - names.keys()
    if unknown:
        raise UserError(f"The category id {min(unknown)} is used but not listed under `categories`.")
    return dict(zip(names, distinct_names(names.values()), strict=True))


def _file_split(parts: Parts) -> str | None:
    return find_split_name([*words_of(stem(parts)), *reversed(parts[:-1])])


class _CocoReader:
    """Collects the records of several COCO files, and joins their categories by name."""

    def __init__(self, listing: Listing, ignore_exif: bool) -> None:
        self.listing = listing
        self.ignore_exif = ignore_exif
        self.class_ids = {"background": 0}
        self.splits: dict[str, dict[Parts, Record]] = defaultdict(dict)
        self.photos: set[Parts] = set()
        self.bad_files: list[str] = []
        self.notices: list[str] = []

    def _objects_by_image(self, content: dict[str, Any]) -> dict[str, list[tuple[int, Any]]]:
        values = {}
        for key, name in _category_names(content).items():
            values[key] = 0 if is_background(name) else self.class_ids.setdefault(name, len(self.class_ids))
        image_ids = [str(image["id"]) for image in content["images"]]
        require_distinct(image_ids, "It", "image ids")
        objects: dict[str, list[tuple[int, Any]]] = {key: [] for key in image_ids}
        for annotation in content["annotations"]:
            key = str(annotation["image_id"])
            if key not in objects:
                raise UserError(f"The image id {key} is used but not listed under `images`.")
            objects[key].append((values[str(annotation["category_id"])], annotation.get("segmentation")))
        return objects

    def add(self, file: Parts, content: dict[str, Any]) -> None:
        beside = [parts for parts in self.listing.images if parts[: len(file) - 1] == file[:-1]]
        finder = FileFinder(beside or self.listing.images)
        file_split = _file_split(file)
        objects = self._objects_by_image(content)
        matches = [finder.find(str(image["file_name"]), file_split) for image in content["images"]]
        if not any(matches):
            self.notices.append(f"None of the photos of {shown(file)} is here, so it is left out.")
            return
        if not file_split and len(self.splits) > 1 and self.photos >= {found[0] for found in matches if found}:
            self.notices.append(f"{shown(file)} repeats the photos of the splits' own files, so it is left out.")
            return
        for image, found in zip(content["images"], matches, strict=True):
            if len(found) != 1:
                self.bad_files.append(f"{shown(file)}: {not_found(image['file_name'], found)}")
                continue
            photo = found[0]
            records = self.splits[file_split or find_split_name(photo[:-1]) or "train"]
            if photo in records:
                raise UserError(f"{shown(photo)} is listed twice for one split. Keep one entry, or name one file.")
            size = None
            if image.get("width") and image.get("height"):
                size = (int(image["width"]), int(image["height"]))
            name = f"{shown(photo)} in {shown(file)}"
            drawing = CocoShapes(name, size, str(self.listing.path(photo)), self.ignore_exif, objects[str(image["id"])])
            records[photo] = self.listing.record(photo, mask=drawing)
            self.photos.add(photo)


def read_coco(listing: Listing, options: DataOptions) -> Source | None:
    """Read the COCO files in a listing, or return None if it has none."""
    files = _read_files(listing)
    if not files:
        return None
    reader = _CocoReader(listing, options.ignore_exif)
    order = ["train", "validation", "test", None]  # the training file comes first, and so decides the class ids
    has_outlines = False
    for file in sorted(files, key=lambda parts: order.index(split_role(_file_split(parts)))):
        annotations = files[file]["annotations"]
        with shapes.errors_in(shown(file)), blaming_input("not in COCO's format", *FORMAT_ERRORS):
            if any("segments_info" in annotation for annotation in annotations):
                raise UserError("This is COCO's panoptic format. Export instances, or semantic masks as PNG.")
            has_outlines |= any(_has_outline(annotation.get("segmentation")) for annotation in annotations)
            if annotations:
                reader.add(file, files[file])
    if not any(content["annotations"] for content in files.values()):
        raise UserError(f"{shown(min(files))} has no annotations. Export it again, with the photos' labels.")
    if not has_outlines:
        raise UserError(f"{shown(min(files))}: {BOXES_ONLY}")
    if not reader.splits:
        raise UserError(f"{' '.join(reader.notices)} Give the folder that holds both the photos and the JSON.")
    splits = {}
    for name, records in reader.splits.items():
        splits[name] = [records[parts] for parts in sorted(records)]
    notices = reader.notices + photos_left_out(listing.images, reader.photos, "the JSON")
    return Source.of_drawings("COCO JSON", splits, list(reader.class_ids), bad_files=reader.bad_files, notices=notices)
