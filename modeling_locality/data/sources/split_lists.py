"""Reads text files such as `train.txt`, which list one split's photos by path, file name or stem."""

import os
from pathlib import Path

from ...core.errors import UserError, some
from ..classes.class_files import content_lines
from ..records import Record, Source, split_role
from .listing import FileFinder, Listing, Parts, is_photo, photos_left_out, shown, stem


def read_split_list(path: Path, images: list[Parts], notices: list[str]) -> list[Parts]:
    """Return the `images` that a file lists. If it lists others too, a notice about those is added to `notices`."""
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
    files = [parts for parts in listing.with_suffix([".txt"]) if split_role(stem(parts))]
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
    source.splits = {}
    for name in names:
        split = [record for photo, record in records.items() if split_of.get(photo) == name]
        source.splits[name] = split
        if all(record.label is None and record.mask is None for record in split):
            source.unlabelled.add(name)
    source.notices += photos_left_out(records, split_of, "any split's list")
