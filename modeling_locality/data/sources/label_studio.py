"""Reads Label Studio's brush labels: a PNG for each painted region, and the JSON that names each task's photo."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...core.errors import UserError, blaming_input, some
from ...core.storage import read_json
from ..classes.class_files import require_one_spelling
from ..decoding.masks import read_mask
from ..decoding.photos import PHOTO_SUFFIXES, photo_size
from ..decoding.shapes import blank_mask
from ..options import DataOptions
from ..records import Drawing, Record, Source, clean_name, find_split_name, sort_names, with_background
from .coco import FORMAT_ERRORS, MAX_JSON_BYTES
from .listing import FileFinder, Listing, Parts, not_found, photos_left_out, shown, suffix

# `region` is the name of the labelling control and then the class, as in `task-3-annotation-7-by-1-tag-moss-0.png`.
_BRUSH_FILE = re.compile(r"task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-[^-]*-(?P<region>.+-.+)-\d+\.png")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file


@dataclass(frozen=True)
class BrushMask(Drawing):
    photo: str
    ignore_exif: bool
    regions: Sequence[tuple[int, str]]  # each region's class id and path

    def draw(self, by_color: bool) -> np.ndarray:
        size = photo_size(self.photo, self.photo, self.ignore_exif)
        mask = blank_mask(size, max((value for value, _ in self.regions), default=0))
        winning_area = np.full(mask.shape, mask.size, dtype=np.int32)  # the smaller region wins an overlap
        for value, path in self.regions:
            opacity = read_mask(path, path)
            if opacity.shape != mask.shape:
                raise UserError(f"{path} is {opacity.shape[1]}x{opacity.shape[0]} but its photo is {size[0]}x{size[1]}")
            inside = opacity > opacity.max() / 2  # a stroke's edge is partly transparent
            area = np.count_nonzero(inside)
            inside &= winning_area >= area
            mask[inside] = value
            winning_area[inside] = area
        return mask


def brush_files(listing: Listing) -> list[Parts]:
    return [parts for parts in listing.images if _BRUSH_FILE.fullmatch(parts[-1])]


def _tasks(listing: Listing) -> Iterator[dict[str, Any]]:
    """Yield the tasks of every JSON or JSON-MIN export."""
    for parts in listing.with_suffix([".json"]):
        path = listing.path(parts)
        content = read_json(path) if path.stat().st_size <= MAX_JSON_BYTES else None
        for task in content if isinstance(content, list) else [content]:
            if isinstance(task, dict) and "id" in task:
                yield task


def _photo_path(task: dict[str, Any]) -> str:
    """Return the path of a task's photo, from the first of its fields that is an image's path or URL."""
    for value in task.get("data", task).values():
        path = unquote(str(value)).partition("?d=")[2] or unquote(str(value).partition("?")[0])
        if suffix(path) in PHOTO_SUFFIXES:
            return path
    return ""


def read_label_studio(listing: Listing, options: DataOptions) -> Source | None:
    """Pair brush PNGs with photos, or return None if there are no such PNGs."""
    files = brush_files(listing)
    if not files:
        return None
    controls: set[str] = set()
    annotated: dict[str, dict[str, Any]] = {}
    with blaming_input("The JSON beside the brush PNGs is not Label Studio's", *FORMAT_ERRORS):
        tasks = {str(task["id"]): task for task in _tasks(listing) if _photo_path(task)}
        for key, task in tasks.items():
            for annotation in task.get("annotations", []):
                controls.update(str(result.get("from_name")) for result in annotation["result"])
                if not annotation.get("was_cancelled"):
                    annotated[key] = annotation
    if not tasks:
        raise UserError(
            f"{len(files)} files such as {shown(files[0])} are Label Studio's brush labels, whose names do not say "
            "which photo they belong to. Also export the project as JSON, and put that file beside them and the photos."
        )
    regions: dict[str, dict[int, list[tuple[str, str]]]] = defaultdict(dict)  # (class, path), by task and annotation
    for parts in files:
        match = _BRUSH_FILE.fullmatch(parts[-1])
        assert match is not None
        region = match["region"]
        control = max(
            (name for name in controls if region.startswith(f"{name}-")), key=len, default=region.split("-")[0]
        )
        label = clean_name(region[len(control) + 1 :])
        regions[match["task"]].setdefault(int(match["annotation"]), []).append((label, str(listing.path(parts))))
    latest = {key: annotations[max(annotations)] for key, annotations in regions.items()}
    labels: set[str] = set()
    for painted in latest.values():
        labels.update(label for label, _ in painted)
    require_one_spelling(labels)
    names = with_background(sort_names(labels))
    values = {name: index for index, name in enumerate(names)}

    photos = listing.without(files).images
    finder = FileFinder(photos)
    records: dict[Parts, Record] = {}
    bad_files = []
    for key in sort_names([*latest, *annotated]):
        path = _photo_path(tasks.get(key, {}))
        found = finder.find(path) or finder.find(_UPLOAD_PREFIX.sub("", path.rpartition("/")[2]))
        if key not in tasks:
            bad_files.append(f"task {key} has brush PNGs but is not in the JSON")
        elif key not in latest and annotated[key]["result"]:
            bad_files.append(f"task {key} has labels in the JSON but no brush PNG")
        elif len(found) != 1 or found[0] in records:
            bad_files.append(
                f"task {key}: {'an earlier task has its photo' if len(found) == 1 else not_found(path, found)}"
            )
        else:
            painted_values = [(values.get(label, 0), file) for label, file in latest.get(key, [])]
            drawing = BrushMask(
                f"the brush PNGs of task {key}", str(listing.path(found[0])), options.ignore_exif, painted_values
            )
            records[found[0]] = listing.record(found[0], mask=drawing)
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo in sorted(records):
        splits[find_split_name(photo[:-1]) or "train"].append(records[photo])
    notices = photos_left_out(photos, records, "any annotated task")
    repeated = [key for key, annotations in regions.items() if len(annotations) > 1]
    if repeated:
        notices.append(f"The tasks {some(repeated)} have several annotations. Only the latest of each is used.")
    return Source.of_drawings("Label Studio's brush labels", splits, names, bad_files=bad_files, notices=notices)
