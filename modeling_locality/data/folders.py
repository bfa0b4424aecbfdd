"""Listing a folder, and reading it as class folders.

The files are listed here because `datasets` guesses splits from words anywhere in a path, and so loses or leaks images.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .images import IMAGE_SUFFIXES
from .records import Record, Source, clean_name, labelled_source, split_role

Parts = tuple[str, ...]
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


@dataclass
class Listing:
    """Every file under `root`, as sorted relative path parts."""

    root: Path
    files: list[Parts]

    @classmethod
    def of(cls, root: Path) -> "Listing":
        files: list[Parts] = []
        above: dict[str, frozenset[Path]] = {}
        for folder, subfolders, names in os.walk(root, followlinks=True):
            path = Path(folder)
            real, ancestors = path.resolve(), above.get(str(path.parent), frozenset())
            if real in ancestors:  # a link back to a folder above
                subfolders.clear()
                continue
            above[str(path)] = ancestors | {real}
            subfolders[:] = [name for name in subfolders if not is_litter(name)]
            parts = path.relative_to(root).parts
            files.extend((*parts, name) for name in names if not is_litter(name))
        return cls(root, sorted(files))

    def with_suffix(self, suffixes: Collection[str]) -> list[Parts]:
        return [parts for parts in self.files if suffix(parts[-1]) in suffixes]

    def named(self, names: Collection[str]) -> list[Parts]:
        return [parts for parts in self.files if parts[-1].lower() in names]

    def images(self) -> list[Parts]:
        return self.with_suffix(IMAGE_SUFFIXES)

    def path(self, parts: Parts) -> str:
        return str(self.root.joinpath(*parts))

    def record(self, parts: Parts, label: str | None = None, mask: Parts | None = None) -> Record:
        return Record("/".join(parts), self.path(parts), label, None if mask is None else self.path(mask))


def wrapper_depth(files: list[Parts]) -> int:
    """How many folders enclose everything, as a zip's top folder does."""
    depth = 0
    while all(len(parts) > depth + 1 for parts in files):
        names = {parts[depth] for parts in files}
        if len(names) > 1 or split_role(names.pop()):
            break
        depth += 1
    return depth


def _holds_splits(images: list[Parts]) -> bool:
    """Whether the top folders are splits. A class may be called `train` too, so its name alone does not decide."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for parts in images:
        if len(parts) > 1:
            subfolders[parts[0]].update(name for name in parts[1:-1][:1] if name.lower() != "images")
    named = [name for name in subfolders if split_role(name)]
    nested = [name for name in named if subfolders[name]]
    if named and len(named) == len(subfolders):
        return True
    if len(nested) > 1:
        return True
    others = [names for name, names in subfolders.items() if name not in named]
    # Classes that all hold the same few subfolders (`day`, `night`) outnumber those; splits do not outnumber classes.
    return any(
        len(subfolders[name]) >= len(others) and all(names <= subfolders[name] for names in others)
        for name in nested
        if len(subfolders[name]) > 1
    )


def _plain_folders(images: list[Parts]) -> list[Parts]:
    """`seg_train/seg_train/cat/1.jpg` and `train_images/cat/1.jpg`, beside their like, as `train/cat/1.jpg`."""
    plain = [parts[1:] if len(parts) > 3 and parts[0] == parts[1] else parts for parts in images]
    tops = {parts[0] for parts in plain if len(parts) > 1}
    words = {top: next((word for word in re.split(r"[-_ .]", top) if split_role(word)), top) for top in tops}
    nested = {parts[0] for parts in plain if len(parts) > 2 and parts[1].lower() != "images"}
    roles = [role for top in tops if (role := split_role(words[top]))]
    has_nested_train = any(split_role(words[top]) == "train" for top in nested)
    if has_nested_train and len(set(roles)) == len(roles) > 1:
        return [(words.get(parts[0], parts[0]), *parts[1:]) for parts in plain]
    return plain if nested and tops == nested and len(roles) == len(tops) else images


def read_class_folders(listing: Listing) -> Source:
    """`[split/]class/.../image`. Images with no class folder above them have no label."""
    images = listing.images()
    depth = wrapper_depth(images)
    plain = _plain_folders([parts[depth:] for parts in images])
    has_splits = _holds_splits(plain)
    splits: dict[str, list[Record]] = defaultdict(list)
    strays = []
    for parts, (*folders, _) in zip(images, plain, strict=True):
        if has_splits and not folders:
            strays.append(f"{'/'.join(parts)} is outside the split folders")
            continue
        split, below = (folders[0], folders[1:]) if has_splits else ("train", folders)
        splits[split].append(listing.record(parts, clean_name(below[0]) if below else None))
    # Kaggle and Tiny-ImageNet put an unlabelled split in one dummy folder.
    for name, records in splits.items():
        labels = {str(record.label).lower() for record in records}
        if has_splits and len(labels) == 1 and labels <= {"images", "unknown", "unlabeled", "unlabelled", name.lower()}:
            elsewhere = {str(r.label).lower() for other in splits if other != name for r in splits[other]}
            if not labels & elsewhere or labels == {"images"}:
                splits[name] = [record._replace(label=None) for record in records]
    source = labelled_source("class folders", splits)
    if source.class_names is None:
        source.layout = "images without labels"
    source.bad_files = strays
    return source
