"""Listing the files under a folder.

The files are listed here because `datasets` guesses splits from words anywhere in a path, and so loses or leaks images.
"""

import os
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import some
from ..decoding.photos import PHOTO_SUFFIXES
from ..records import Drawing, Record, printable, split_role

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
        return self.with_suffix(PHOTO_SUFFIXES)

    def path(self, parts: Parts) -> str:
        return str(self.root.joinpath(*parts))

    def record(self, parts: Parts, label: str | None = None, mask: Parts | Drawing | None = None) -> Record:
        return Record(shown(parts), self.path(parts), label, self.path(mask) if isinstance(mask, tuple) else mask)


def shown(parts: Parts) -> str:
    return printable("/".join(parts))


def stem(parts: Parts) -> str:
    return parts[-1].rpartition(".")[0]


def photos_left_out(images: Iterable[Parts], used: Container[Parts], where: str) -> list[str]:
    """Return a notice of the photos that a list of them does not name, if there are any."""
    left = [shown(parts) for parts in images if parts not in used]
    return [f"{len(left)} photos are not in {where}, and are left out: {some(left, 3)}."] if left else []


def wrapper_depth(files: list[Parts]) -> int:
    """How many folders enclose everything, as a zip's top folder does."""
    depth = 0
    while files and all(len(parts) > depth + 1 for parts in files):
        names = {parts[depth] for parts in files}
        if len(names) > 1 or split_role(names.pop()):
            break
        depth += 1
    return depth
