"""Follows Ultralytics' `data.yaml`, which names a data set's folder, splits and classes."""

import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import UserError, blaming_input, some
from ...core.yaml_files import MAX_YAML_BYTES, read_mapping
from ...transforms.masks import read_mask
from ..classes.class_files import in_id_order
from ..options import DataOptions
from ..records import Drawing, Record, Source, clean_name, distinct_names, find_split_name, split_role, with_background
from .listing import Listing, Parts, folded, is_photo, path_parts, photos_left_out, shown, split_of_photo, stem, suffix
from .side_files import read_split_list

YAML_SUFFIXES = (".yaml", ".yml")


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links, and so rename the photos)


class DataYaml:
    """The settings of a YAML file, with every value as text, and the files that they point to.

    Attributes:
        split_of: The split of each photo in `listing`. It is empty if the file names no split.
    """

    def __init__(self, found: dict[Parts, dict[str, Any]], listing: Listing, options: DataOptions) -> None:
        self.name = shown(min(found))
        self.settings = found[min(found)]
        self.notices: list[str] = []
        # Paths are absolute while the splits are sought, since those may lie outside the listed folder.
        self.top = _absolute(listing.root)
        self.files = [(*self.top.parts, *parts) for parts in listing.files]
        self.may_leave = suffix(options.data) != ".zip"
        self.is_given = suffix(options.data) in YAML_SUFFIXES
        self.split_of: dict[Parts, str] = {}
        first_in_folder = {parts[:-1]: parts for parts in reversed(found)}
        for parts in sorted(first_in_folder.values()):
            self._add_splits(parts, found[parts])
        self.listing = self._data_listing() if self.split_of else listing
        depth = len(_absolute(self.listing.root).parts)
        self.split_of = {photo[depth:]: split for photo, split in self.split_of.items()}

    def class_names(self) -> list[str]:
        names = self.settings["names"]
        if isinstance(names, dict):
            names = in_id_order(list(names.items()), self.name)
        is_list = isinstance(names, list) and all(isinstance(name, str) and name.strip() for name in names)
        if not names or not is_list:
            raise UserError(f"In {self.name}, `names` must be a list of names, or a map from ids to names.")
        if str(self.settings.get("nc", len(names))) != str(len(names)):
            raise UserError(f"{self.name} has `nc: {self.settings['nc']}` but {len(names)} names.")
        if "kpt_shape" in self.settings:
            raise UserError(f"{self.name} describes keypoints, not outlines. Export the data for segmentation.")
        return distinct_names(map(clean_name, names))

    def _list(self, folder: Path) -> Listing:
        if folder.is_relative_to(self.top):
            return Listing(Path(), [parts for parts in self.files if parts[: len(folder.parts)] == folder.parts])
        return Listing(Path(), [(*folder.parts, *parts) for parts in Listing.of(folder).files])

    def _locate(self, folder: Path, declared: str, entry: str) -> list[tuple[Path, Path]]:
        """Return the (data set's folder, entry's path) pairs that exist, the likeliest first.

        `path` may be relative to the YAML file or to a `datasets` folder, or out of date. Roboflow starts entries with
        a wrong `../`. Of a folder that was copied with its YAML file, the copy is preferred to the original.
        """
        written = Path(os.path.expanduser(declared.replace("\\", "/")))  # noqa: PTH111 (it takes any text)
        bases = [folder, folder / "datasets", folder.parent, folder.parent / "datasets"] if declared else []
        roots = [base / written for base in bases]
        roots += [folder.joinpath(*path_parts(declared)[start:]) for start in range(len(path_parts(declared)) + 1)]
        entry = entry.replace("\\", "/")
        endings = [entry, entry.removeprefix("../")]
        if entry.startswith("/"):
            parts = path_parts(entry)
            endings += ["/".join(parts[start:]) for start in range(len(parts) - 1)]
        found = []
        for root in map(_absolute, roots):
            for path in (_absolute(root / ending) for ending in endings):
                if os.path.exists(path) and (self.may_leave or path.is_relative_to(self.top)):  # noqa: PTH110
                    found.append((root if self.may_leave else self.top, path))
        if not (self.is_given and (declared or entry.startswith("/"))):
            found.sort(key=lambda pair: not pair[1].is_relative_to(self.top))
        return found

    def _match_end(self, root: Path, entry: str) -> Path | None:
        """Return the one file or folder under `root` whose path ends like an entry that is out of date."""
        written = folded(path_parts(entry))
        places: set[Parts] = set()
        for parts in self._list(root).files:
            places.update(parts[:end] for end in range(len(root.parts) + 1, len(parts)))
            if suffix(parts[-1]) == suffix(entry) == ".txt":
                places.add(parts)
        for start in range(len(written)):
            if find_split_name(written) and not find_split_name(written[start:]):
                break  # what is left, such as `images`, would fit every split
            matches = [Path(*parts) for parts in places if folded(parts[start - len(written) :]) == written[start:]]
            matches = sorted(path for path in matches if path.suffix.lower() == ".txt" or self._list(path).images)
            if len(matches) > 1:
                raise UserError(f"`{entry}` could mean {some(matches)}. Set the YAML file's `path` to its folder.")
            if matches:
                return matches[0]
        return None

    def _add_splits(self, file: Parts, settings: dict[str, Any]) -> None:
        """Add the photos of one file's splits. A photo that two splits list stays in the first, so none is leaked."""
        folder = self.top.joinpath(*file[:-1])
        declared = settings["path"].strip() if isinstance(settings.get("path"), str) else ""
        entries = []
        for split in sorted(filter(split_role, settings), key=lambda name: split_role(name) != "train"):
            values = settings[split] if isinstance(settings[split], list) else [settings[split]]
            entries += [(split, value.strip()) for value in values if isinstance(value, str) and value.strip()]
        places = {entry: self._locate(folder, declared, entry) for _, entry in entries}
        root = next((found[0][0] for found in places.values() if found), None)
        parent = _absolute(folder / declared).parent
        if entries and root is None and folder in parent.parents and os.path.isdir(parent):  # noqa: PTH112
            raise UserError(f"{shown(file)} has `path: {declared}`, but its splits are not there. Correct the path.")
        for split, entry in entries:
            located = [path for found, path in places[entry] if found == root]
            path = located[0] if located else self._match_end(root or self.top, entry)
            photos = []
            if path and path.is_file():
                photos = read_split_list(path, self._list(root or self.top).images, self.notices)
            elif path:
                photos = self._list(path).images
            if not photos and split_role(split) != "test":  # Roboflow names a test split even where there is none
                self.notices.append(f"{shown(file)} has `{split}: {entry}`, but no photos were found there.")
            repeated = [photo for photo in photos if self.split_of.setdefault(photo, split) != split]
            if repeated:
                self.notices.append(
                    f"{shown(file)} has `{split}: {entry}`, but {len(repeated)} of those photos are in the "
                    f"{self.split_of[repeated[0]]} split already, so they are left out of {split}."
                )

    def _data_listing(self) -> Listing:
        """Return only the files of the folders that hold the splits' photos and, beside those, their labels."""
        folders = set()
        for parts in {photo[:-1] for photo in self.split_of}:
            ends = [place for place, name in enumerate(parts) if name.lower() == "images"]
            folder = Path(*parts[: ends[-1]]) if ends else Path(*parts).parent
            is_inside = Path(*parts).is_relative_to(self.top)
            folders.add(self.top if is_inside and not folder.is_relative_to(self.top) else folder)
        files: set[Parts] = set()
        for folder in folders:
            files.update(self._list(folder).files)
        root = self.top
        if all(folder.is_relative_to(root) for folder in folders):
            images = [parts[len(root.parts) :] for parts in self._list(root).images if parts not in files]
            self.notices += photos_left_out(images, (), "the folders that the YAML file names")
            # The files beside the YAML file stay, unless they are photos, since they may list the classes.
            files.update(parts for parts in self.files if len(parts) == len(root.parts) + 1 and not is_photo(parts))
        else:
            root = Path(os.path.commonpath(folders))
            self.notices.append(f"The YAML file points to {root}.")
        return Listing(root, sorted(parts[len(root.parts) :] for parts in files))


def read_data_yaml(listing: Listing, options: DataOptions) -> DataYaml | None:
    """Read the YAML files that have `names` or `nc`, one in each folder, or return None if there are none."""
    found: dict[Parts, dict[str, Any]] = {}
    for parts in listing.with_suffix(*YAML_SUFFIXES):
        path = listing.path(parts)
        text = listing.text(parts) if path.is_file() and path.stat().st_size <= MAX_YAML_BYTES else ""
        if re.search(r"(^|[\r\n])\W*(names|nc)\W*:", text, re.IGNORECASE):
            found[parts] = {key.lower(): value for key, value in read_mapping(path).items()}
    found = {parts: settings for parts, settings in found.items() if "names" in settings} or found
    if not found:
        return None
    if len({repr(settings.get("names")) for settings in found.values()}) > 1:
        raise UserError(f"{some(list(map(shown, found)))} name different classes. Give one of these files as the data.")
    return DataYaml(found, listing, options)


def _renumber(path: Path, mapping: dict[int, int], by_color: bool) -> np.ndarray:
    """Return a mask with its values renumbered by `label_mapping`. Values that it lacks stay as they are."""
    stored = read_mask(str(path), str(path))
    if stored.min() < 0 or stored.max() > 255:
        raise UserError(f"{path} holds colours or values above 255, to which `label_mapping` does not apply")
    return np.array([mapping.get(value, value) for value in range(256)])[stored]


def read_semantic_masks(described: DataYaml) -> Source | None:
    """Read Ultralytics' semantic format, where `masks_dir` mirrors `images/`, or return None for another format."""
    listing = described.listing
    settings = described.settings
    has_outlines = any("labels" in parts for parts in listing.with_suffix(".txt"))
    split_of = described.split_of
    if not split_of and settings.get("masks_dir"):
        photos = [parts for parts in listing.images if "images" in folded(parts[:-1])]
        split_of = {parts: split_of_photo(parts) for parts in photos}
    if "names" not in settings or not split_of or (has_outlines and not settings.get("masks_dir")):
        return None
    mapping = {}
    with blaming_input(f"In {described.name}, `label_mapping` must map values to ids", TypeError, ValueError):
        for value, target in dict(settings.get("label_mapping") or {}).items():
            if 0 <= int(value) <= 255:
                mapping[int(value)] = 255 if target in ("ignore_label", "null", "~", "") else int(target)
    masks_dir = path_parts(str(settings.get("masks_dir") or "masks"))
    masks = {folded((*parts[:-1], stem(parts))): parts for parts in listing.with_suffix(".png")}
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo, split in sorted(split_of.items()):
        before, images, after = "/".join(("", *folded((*photo[:-1], stem(photo))))).rpartition("/images/")
        mask = masks.get((*path_parts(before), *folded(masks_dir), *after.split("/"))) if images else None
        drawing = Drawing(shown(mask), partial(_renumber, listing.path(mask), mapping)) if mask and mapping else None
        splits[split].append(listing.record(photo, mask=drawing or mask))
    source = Source(layout="Ultralytics' semantic masks", splits=splits, has_masks=True)
    if source.unlabelled == set(splits):
        if settings.get("masks_dir"):
            raise UserError(f"{described.name} has `masks_dir: {settings['masks_dir']}`, but no photo has a PNG there.")
        return None
    names = described.class_names()
    source.class_names = with_background(names) if len(names) == 1 else names
    if mapping:
        source.mask_values = range(len(source.class_names))
        source.ignored_values = [255]
    return source
