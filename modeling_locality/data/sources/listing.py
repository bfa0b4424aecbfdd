"""Lists the files under a folder, and finds the photos that label files refer to.

We list files ourselves because `datasets` guesses splits from words anywhere in a path, and so loses or leaks images.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...core.errors import some
from ..decoding.photos import PHOTO_SUFFIXES
from ..records import Drawing, Record, clean_name, find_split_name, printable, split_role

Parts = tuple[str, ...]  # a file's path below the listed folder, as folder names followed by the file's name
_SYSTEM_FILES = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|@eadir|\$recycle\.bin|system volume information|thumbs\.db|desktop\.ini", re.I
)


def is_system_file(name: str) -> bool:
    return _SYSTEM_FILES.fullmatch(name) is not None


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def stem(parts: Parts) -> str:
    return parts[-1].rpartition(".")[0]


def is_photo(parts: Parts) -> bool:
    return suffix(parts[-1]) in PHOTO_SUFFIXES


def shown(parts: Parts) -> str:
    """Return a path as messages and reports show it."""
    return printable("/".join(parts))


def folded(parts: Parts) -> Parts:
    """Return a path in a form that is equal for all letter cases and Unicode spellings."""
    return tuple(clean_name(part).casefold() for part in parts)


def path_parts(path: str) -> Parts:
    """Split a path that was written on any system."""
    return tuple(part for part in re.split(r"[/\\]", path.strip()) if part not in ("", ".", ".."))


def words_of(name: str) -> list[str]:
    return re.split(r"[-_. ]", name)


def folder_split(parts: Parts) -> str | None:
    """Return the split that one of a file's folders names, alone or among other words as in `train_images`."""
    return find_split_name(parts[:-1]) or find_split_name(words_of(" ".join(parts[:-1])))


def wrapper_depth(files: list[Parts]) -> int:
    """Return how many folders enclose all the files, as a zip's top folder does. A split's folder does not count."""
    depth = 0
    while files and all(len(parts) > depth + 1 for parts in files):
        names = {parts[depth] for parts in files}
        if len(names) > 1 or split_role(names.pop()):
            break
        depth += 1
    return depth


@dataclass(frozen=True)
class Listing:
    """The sorted files under `root`."""

    root: Path
    files: list[Parts]

    @classmethod
    def of(cls, root: Path) -> "Listing":
        """List a folder, following links and leaving out hidden and system files."""
        files: list[Parts] = []
        ancestors_of: dict[Path, frozenset[Path]] = {}
        for folder, subfolders, names in os.walk(root, followlinks=True):
            path = Path(folder)
            ancestors = ancestors_of.get(path.parent, frozenset())
            if path.resolve() in ancestors:  # a link back to a folder above would loop forever
                subfolders.clear()
                continue
            ancestors_of[path] = ancestors | {path.resolve()}
            subfolders[:] = [name for name in subfolders if not is_system_file(name)]
            parts = path.relative_to(root).parts
            files.extend((*parts, name) for name in names if not is_system_file(name))
        return cls(root, sorted(files))

    @cached_property
    def images(self) -> list[Parts]:
        return list(filter(is_photo, self.files))

    def with_suffix(self, suffixes: Collection[str]) -> list[Parts]:
        return [parts for parts in self.files if suffix(parts[-1]) in suffixes]

    def named(self, names: Collection[str]) -> list[Parts]:
        return [parts for parts in self.files if parts[-1].lower() in names]

    def without(self, left_out: Iterable[Parts]) -> "Listing":
        return Listing(self.root, sorted(set(self.files).difference(left_out)))

    def path(self, parts: Parts) -> Path:
        return self.root.joinpath(*parts)

    def record(self, parts: Parts, label: str | None = None, mask: Parts | Drawing | None = None) -> Record:
        stored_mask = str(self.path(mask)) if isinstance(mask, tuple) else mask
        return Record(shown(parts), str(self.path(parts)), label, stored_mask)


class FileFinder:
    """Finds files by a path that was written on another machine, of which only the end need still be true."""

    def __init__(self, files: Iterable[Parts], with_stems: bool = False) -> None:
        self._by_end: dict[Parts, list[Parts]] = defaultdict(list)
        for parts in files:
            key = folded(parts)
            for start in range(len(key)):
                self._by_end[key[start:]].append(parts)
                if with_stems:
                    self._by_end[(*key[start:-1], stem(key))].append(parts)

    def find(self, path: str, split: str | None = None) -> list[Parts]:
        """Return the files matching the longest end of `path`, preferring its exact case and the folder of `split`."""
        written = path_parts(path)
        found: list[Parts] = []
        for start in range(len(written)):
            found = found or self._by_end.get(folded(written[start:]), [])
        found = [parts for parts in found if parts[-1] == written[-1]] or found
        if len(found) > 1 and split:
            role = split_role(split)
            found = [parts for parts in found if split_role(folder_split(parts)) == role] or found
        return found


def not_found(path: str, found: list[Parts]) -> str:
    """Return the message for a path that matches no photo, or several."""
    return f"{'several images match' if found else 'there is no image'} {path!r}"


def photos_left_out(images: Iterable[Parts], used: Container[Parts], where: str) -> list[str]:
    """Return a notice about the images that are not `used`, if there are any."""
    left = [shown(parts) for parts in images if parts not in used]
    return [f"{len(left)} photos are not in {where}, and are left out: {some(left, 3)}."] if left else []
