"""Reads the small files that describe a data set: legends such as `labelmap.txt`, and lists such as `train.txt`."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ...core.errors import UserError, some
from ...core.files import LEGEND_FILE
from ..classes.class_files import content_lines, read_class_names, read_color_map
from ..records import Legend, Record, Source, split_role
from .listing import FileFinder, Listing, Parts, is_photo, photos_left_out, shown, stem, wrapper_depth

_CLASS_LISTS = ("classes.txt", "class_names.txt", "id2label.json")
_LEGEND_NAME = re.compile(
    r"(classes|id2label|label2id|colou?rs|(class|label|colou?r)[-_]?(map|dict|names|colou?rs)\w*)\.(txt|csv|json)"
    r"|labels\.txt"
)
_HAS_COLORS = re.compile(r'#[0-9a-f]{6}|(\d[\d.e+]*[ \t,;:"]+){2}\d', re.IGNORECASE)


def add_class_list(source: Source, listing: Listing) -> None:
    """Take the class names from a list at the top of the data, or from Roboflow's list in each split."""
    top = wrapper_depth(listing.images) + 1
    lists = [parts for parts in listing.named(*_CLASS_LISTS) if len(parts) <= top][:1] or listing.named("_classes.csv")
    found = [read_class_names(listing.path(parts)) for parts in lists]
    if any(names != found[0] for names in found):
        raise UserError(f"{some(list(map(shown, lists)))} list different classes. Export the splits together.")
    if found:
        source.class_names = found[0]
        source.notices.append(f"Class names come from {shown(lists[0])}.")


def find_legend(listing: Listing, notices: list[str]) -> Legend | None:
    """Return the topmost file that is named like a legend and reads as one. It is used only if it fits the data."""
    top = wrapper_depth(listing.images) + 1
    for parts in sorted(listing.files, key=len):
        # Deeper down, a `legend.csv` belongs to some predictions of ours, and not to the data's own masks.
        if not _LEGEND_NAME.fullmatch(parts[-1].lower()) and (parts[-1] != LEGEND_FILE or len(parts) > top):
            continue
        path = listing.path(parts)
        try:
            if path.suffix.lower() != ".json" and _HAS_COLORS.search(listing.text(parts)):
                return Legend(shown(parts), str(path), *read_color_map(str(path)))
            names = [name for name in read_class_names(path) if name != "__ignore__"]  # LabelMe's id -1
            if not is_photo((re.split(r"[\s,;]", names[-1] if names else "")[0],)):
                return Legend(shown(parts), str(path), names, colors=[])
        except UserError as error:
            notices.append(f"{shown(parts)} is not used. {error}")
    return None


def read_split_list(path: Path, images: list[Parts], notices: list[str]) -> list[Parts]:
    """Return the `images` that a file lists by path, name or stem. If it lists others too, a notice is added."""
    finder = FileFinder(images, with_stems=True)
    photos = []
    missing = []
    for _, line in content_lines(path):
        found = finder.find(line, path.stem) or finder.find(line.split()[0], path.stem)  # a label may follow the name
        if not found and line.startswith("/") and os.path.isfile(line):  # noqa: PTH113 (it takes any text)
            found = [Path(line).parts]
        if len(found) == 1:
            photos += found
        else:
            missing.append(line)
    # A file that names no photo at all may be something else, such as notes.
    if missing and (photos or is_photo((missing[0],))):
        total = len(photos) + len(missing)
        notices.append(
            f"{path.name} lists {total} photos, of which only {len(photos)} were found. Missing: {some(missing, 3)}."
        )
    return photos


def apply_split_lists(source: Source, listing: Listing) -> None:
    """Check the split lists against the photos, and divide data that has no splits of its own by those lists."""
    files = [parts for parts in listing.with_suffix(".txt") if split_role(stem(parts))]
    if not files:
        return
    files.sort(key=lambda parts: split_role(stem(parts)) != "train")
    records: dict[Parts, Record] = {}
    for split in source.splits.values():
        records.update((tuple(record.name.split("/")), record) for record in split)
    split_of: dict[Parts, str] = {}
    for parts in files:
        try:
            photos = read_split_list(listing.path(parts), list(records), source.notices)
        except UserError:  # a file that is not text lists no photos
            continue
        if not listing.path(parts).stat().st_size and len(files) > 1:
            source.notices.append(f"{shown(parts)} is empty.")
        split_of = dict.fromkeys(records.keys() & photos, stem(parts)) | split_of
    names = sorted(set(split_of.values()))
    has_one_list_each = len({split_role(stem(parts)) for parts in files}) == len(files)  # and not one for each fold
    if len(source.splits) > 1 or source.unlabelled or len(names) < 2 or not has_one_list_each:
        return
    source.splits = {name: [records[photo] for photo in records if split_of.get(photo) == name] for name in names}
    source.unlabelled = replace(source, unlabelled=set()).unlabelled
    source.notices += photos_left_out(records, split_of, "any split's list")
