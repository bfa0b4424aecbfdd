"""Reads Label Studio's brush labels: a PNG for each painted region, and the JSON that names each task's photo."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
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


def _tasks(listing: Listing) -> Iterator[dict[str, Any]]:
    """Yield the tasks of every JSON or JSON-MIN export. The latter repeats a task for each of its annotations."""
    for content in map(listing.json, listing.with_suffix(".json")):
        for task in content if isinstance(content, list) else [content]:
            if isinstance(task, dict) and "id" in task and _photo_path(task):
                yield task


def _annotations(task: dict[str, Any]) -> Iterator[tuple[int, bool]]:
    """Yield the id of each of a task's annotations that was not skipped, and whether it has any labels."""
    if task.get("annotation_id"):
        yield int(task["annotation_id"]), any(isinstance(value, list) and value for value in task.values())
    for annotation in task.get("annotations", []):
        if not annotation.get("was_cancelled"):
            yield int(annotation.get("id", 0)), bool(annotation["result"])


def _as_uploaded(name: str) -> str:
    """Return a file's name as Label Studio stores it: `IMG 1 (2).jpg` becomes `IMG_1_2.jpg`."""
    return re.sub(r"[^-\w.]", "", clean_name(name).replace(" ", "_"))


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
    tasks = {}
    annotated: dict[str, tuple[int, bool]] = {}  # each task's latest annotation: its id, and whether it has labels
    with blaming_input("The JSON beside the brush PNGs is not Label Studio's", *FORMAT_ERRORS):
        for task in _tasks(listing):
            key = str(task["id"])
            tasks[key] = task
            for annotation in task.get("annotations", []):
                controls.update(str(result.get("from_name")) for result in annotation["result"])
            for found_annotation in _annotations(task):
                annotated[key] = max(found_annotation, annotated.get(key, found_annotation))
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
    latest = {}
    for key, annotations in regions.items():
        # An annotation without labels has no PNG, so only the JSON knows of it.
        number = annotated.get(key, (0, False))[0] or max(annotations)
        if number in annotations:
            latest[key] = annotations[number]
    labels = {label for label, _ in chain.from_iterable(latest.values())}
    require_one_spelling(labels)

    photos = listing.without(files).images
    finder = FileFinder(photos)
    uploads = defaultdict(list)
    for parts in photos:
        uploads[_as_uploaded(parts[-1])].append(parts)
    drawn = DrawnMasks(listing, options)
    for key in sort_names([*latest, *annotated]):
        path = _photo_path(tasks.get(key, {}))
        uploaded = _UPLOAD_PREFIX.sub("", path.rpartition("/")[2])
        found = finder.find(path) or uploads.get(_as_uploaded(uploaded)) or finder.find(uploaded)
        if key not in tasks:
            drawn.bad_files.append(f"task {key} has brush PNGs but is not in the JSON")
        elif key not in latest and annotated[key][1]:
            drawn.bad_files.append(f"task {key} has labels in the JSON but no brush PNG")
        elif len(found) != 1:
            drawn.bad_files.append(f"task {key}: {not_found(path, found)}")
        elif found[0] in drawn.photos:
            drawn.bad_files.append(f"task {key}: an earlier task has its photo")
        else:
            drawn.add(found[0], found[0], partial(_paint, latest.get(key, [])), name=f"the brush PNGs of task {key}")
    drawn.notice_left_out(photos, "any annotated task")
    repeated = [key for key, annotations in regions.items() if len(annotations) > 1]
    if repeated:
        drawn.notices.append(f"The tasks {some(repeated)} have several annotations. Only the latest of each is used.")
    return drawn.source("Label Studio's brush labels", sort_names(labels))
