"""Reads Label Studio's brush labels: a PNG for each painted region, and the JSON that names each task's photo."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import unquote

from ...core.errors import UserError, blaming_input, some
from ...transforms.masks import read_mask
from ..classes.class_files import require_one_spelling
from ..decoding.photos import PHOTO_SUFFIXES
from ..decoding.shapes import Canvas, pixel_shape
from ..options import DataOptions
from ..records import Source, clean_name, sort_names
from .drawn_masks import FORMAT_ERRORS, DrawnMasks
from .listing import FileFinder, Listing, Parts, not_found, shown, suffix

# `region` is the name of the labelling control and then the class, as in `task-3-annotation-7-by-1-tag-moss-0.png`.
_BRUSH_FILE = re.compile(r"task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-[^-]*-(?P<region>.+-.+)-\d+\.png")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file


def _paint(regions: Sequence[tuple[str, str]], canvas: Canvas) -> None:
    shapes = []
    for label, path in regions:
        opacity = read_mask(path, path)
        if opacity.shape != canvas.mask.shape:
            width, height = canvas.size
            raise UserError(f"{path} is {opacity.shape[1]}x{opacity.shape[0]} but its photo is {width}x{height}")
        shapes.append((label, pixel_shape(opacity > opacity.max() / 2)))  # a stroke's edge is partly transparent
    canvas.paint(shapes)


def brush_files(listing: Listing) -> list[Parts]:
    return [parts for parts in listing.images if _BRUSH_FILE.fullmatch(parts[-1])]


def _tasks(listing: Listing) -> dict[str, dict[str, Any]]:
    """Return the tasks of every JSON or JSON-MIN export, by their ids."""
    tasks = {}
    for content in map(listing.json, listing.with_suffix(".json")):
        for task in content if isinstance(content, list) else [content]:
            if isinstance(task, dict) and "id" in task and _photo_path(task):
                tasks[str(task["id"])] = task
    return tasks


def _photo_path(task: dict[str, Any]) -> str:
    """Return the path of a task's photo, from the first of its fields that is an image's path or URL."""
    for value in task.get("data", task).values():
        path = unquote(str(value)).partition("?d=")[2] or unquote(str(value).partition("?")[0])
        if suffix(path) in PHOTO_SUFFIXES:
            return path
    return ""


def read_label_studio(listing: Listing, options: DataOptions) -> Source | None:
    files = brush_files(listing)
    if not files:
        return None
    controls: set[str] = set()
    annotated: dict[str, dict[str, Any]] = {}
    with blaming_input("The JSON beside the brush PNGs is not Label Studio's", *FORMAT_ERRORS):
        tasks = _tasks(listing)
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
        known = [name for name in controls if region.startswith(f"{name}-")]
        control = max(known, key=len, default=region.split("-")[0])
        label = clean_name(region[len(control) + 1 :])
        regions[match["task"]].setdefault(int(match["annotation"]), []).append((label, str(listing.path(parts))))
    latest = {key: annotations[max(annotations)] for key, annotations in regions.items()}
    labels = {label for label, _ in chain.from_iterable(latest.values())}
    require_one_spelling(labels)

    photos = listing.without(files).images
    finder = FileFinder(photos)
    drawn = DrawnMasks(listing, options)
    for key in sort_names([*latest, *annotated]):
        path = _photo_path(tasks.get(key, {}))
        found = finder.find(path) or finder.find(_UPLOAD_PREFIX.sub("", path.rpartition("/")[2]))
        if key not in tasks:
            drawn.bad_files.append(f"task {key} has brush PNGs but is not in the JSON")
        elif key not in latest and annotated[key]["result"]:
            drawn.bad_files.append(f"task {key} has labels in the JSON but no brush PNG")
        elif len(found) != 1:
            drawn.bad_files.append(f"task {key}: {not_found(path, found)}")
        elif found[0] in drawn.photos:
            drawn.bad_files.append(f"task {key}: an earlier task has its photo")
        else:
            drawn.add(found[0], f"the brush PNGs of task {key}", partial(_paint, latest.get(key, [])))
    drawn.notice_left_out(photos, "any annotated task")
    repeated = [key for key, annotations in regions.items() if len(annotations) > 1]
    if repeated:
        drawn.notices.append(f"The tasks {some(repeated)} have several annotations. Only the latest of each is used.")
    return drawn.source("Label Studio's brush labels", sort_names(labels))
