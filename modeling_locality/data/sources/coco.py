"""Reads COCO JSON with polygons or run-length masks, from one file or from one for each split."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from ...core.errors import UserError, blaming_input
from ...core.files import COCO_FOLDER
from ..classes.class_files import require_distinct
from ..decoding import shapes
from ..options import DataOptions
from ..records import CLASSES_KEY, Source, class_name, distinct_names, find_split_name, split_role
from .drawn_masks import FORMAT_ERRORS, DrawnMasks
from .listing import FileFinder, Listing, Parts, not_found, shown, split_of_photo, stem, words_of
from .unused_labels import BOXES_ONLY

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info", "panoptic_", "stuff_")  # beside COCO's `instances_`
_LABEL_FILE_NAME = re.compile("coco|instances|annotation|label|train|val|test", re.IGNORECASE)


def _paint(objects: Sequence[tuple[str, Any]], canvas: shapes.Canvas) -> None:
    shapes.require_few_shapes(len(objects))
    canvas.paint((label, _shape(outline, canvas.size)) for label, outline in objects)
    if not any(isinstance(outline, dict) for _, outline in objects):
        shapes.require_pixel_coordinates(chain.from_iterable(outline for _, outline in objects))


def _has_outline(segmentation: object) -> bool:
    return isinstance(segmentation, dict | list) and any(part != [] for part in segmentation)


def _shape(segmentation: Any, size: shapes.Size) -> shapes.Shape | None:
    if not _has_outline(segmentation):
        raise UserError("an object has a box but no outline")
    if isinstance(segmentation, dict):
        return shapes.run_length_shape(segmentation, size)
    is_one_outline = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
    return shapes.polygon_shape([segmentation] if is_one_outline else segmentation, size)


def _read_files(listing: Listing) -> dict[Parts, dict[str, Any]]:
    """Return the contents of each COCO file. A broken JSON file is an error only if it is named like labels."""
    stems = {stem(parts) for parts in listing.images}
    candidates = [parts for parts in listing.with_suffix(".json") if stem(parts) not in stems]
    if any(parts[-1].startswith("instances_") for parts in candidates):
        candidates = [parts for parts in candidates if not parts[-1].startswith(_OTHER_TASKS)]
    files = {}
    for parts in candidates:
        try:
            content = listing.json(parts)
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


def _add_file(drawn: DrawnMasks, file: Parts, content: dict[str, Any], names: dict[str, str]) -> None:
    require_distinct([str(image["id"]) for image in content["images"]], "It", "image ids")
    objects: dict[str, list[tuple[str, Any]]] = {str(image["id"]): [] for image in content["images"]}
    for annotation in content["annotations"]:
        key = str(annotation["image_id"])
        if key not in objects:
            raise UserError(f"The image id {key} is used but not listed under `images`.")
        objects[key].append((names[str(annotation["category_id"])], annotation.get("segmentation")))

    beside = [parts for parts in drawn.listing.images if parts[: len(file) - 1] == file[:-1]]
    finder = FileFinder(beside or drawn.listing.images)
    file_split = _file_split(file)
    folder = f"{COCO_FOLDER}/" if CLASSES_KEY in content else ""  # `predict` puts the photos there
    matches = [finder.find(f"{folder}{image['file_name']}", file_split) for image in content["images"]]
    if not any(matches):
        drawn.notices.append(f"None of the photos of {shown(file)} is here, so it is left out.")
        return
    if not file_split and len(drawn.splits) > 1 and drawn.photos >= {found[0] for found in matches if found}:
        drawn.notices.append(f"{shown(file)} repeats the photos of the splits' own files, so it is left out.")
        return
    for image, found in zip(content["images"], matches, strict=True):
        if len(found) != 1:
            drawn.bad_files.append(f"{shown(file)}: {not_found(image['file_name'], found)}")
            continue
        photo = found[0]
        split = file_split or split_of_photo(photo)
        if photo in drawn.splits[split]:
            raise UserError(f"{shown(photo)} is listed twice for one split. Keep one entry, or name one file.")
        size = (int(image["width"]), int(image["height"])) if image.get("width") and image.get("height") else None
        drawn.declare(photo, content, "the JSON")
        drawn.add(
            photo, file, partial(_paint, objects[str(image["id"])]), split, size, f"{shown(photo)} in {shown(file)}"
        )


def read_coco(listing: Listing, options: DataOptions) -> Source | None:
    files = _read_files(listing)
    if not files:
        return None
    drawn = DrawnMasks(listing, options)
    labels: list[str] = []
    order = ["train", "validation", "test", None]  # the training file comes first, and so decides the class ids
    has_outlines = False
    for file in sorted(files, key=lambda parts: order.index(split_role(_file_split(parts)))):
        annotations = files[file]["annotations"]
        with shapes.errors_in(shown(file)), blaming_input("not in COCO's format", *FORMAT_ERRORS):
            if any("segments_info" in annotation for annotation in annotations):
                raise UserError("This is COCO's panoptic format. Export instances, or semantic masks as PNG.")
            has_outlines |= any(_has_outline(annotation.get("segmentation")) for annotation in annotations)
            if annotations:
                names = _category_names(files[file])
                labels += names.values()
                _add_file(drawn, file, files[file], names)
    if not any(content["annotations"] for content in files.values()):
        raise UserError(f"{shown(min(files))} has no annotations. Export it again, with the photos' labels.")
    if not has_outlines:
        raise UserError(f"{shown(min(files))}: {BOXES_ONLY}")
    if not drawn.splits:
        raise UserError(f"{' '.join(drawn.notices)} Give the folder that holds both the photos and the JSON.")
    drawn.notice_left_out(listing.images, "the JSON")
    return drawn.source("COCO JSON", labels)
