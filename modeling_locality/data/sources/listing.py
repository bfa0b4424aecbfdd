"""Lists the files in a folder or a zip, and finds the photos that label files refer to.

We list files ourselves because `datasets` guesses splits from words anywhere in a path, and so loses or leaks images.
"""

import hashlib
import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...core.errors import UserError, blaming_input, some
from ...core.files import RECORD_FILE
from ...core.locations import cached_folder
from ...core.storage import read_json, read_text
from ..decoding.photos import PHOTO_SUFFIXES
from ..records import Drawing, Record, clean_name, find_split_name, printable, split_role

Parts = tuple[str, ...]  # a file's path below the listed folder, as folder names followed by the file's name
MAX_JSON_BYTES = 2**30
MAX_UNPACKED_BYTES = 10**12
MAX_EXPANSION = 500  # applies above a gigabyte; images are compressed already, so real data expands far less
_SYSTEM_FILES = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|@eadir|\$recycle\.bin|system volume information|thumbs\.db|desktop\.ini", re.I
)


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


def split_of_photo(parts: Parts) -> str:
    return find_split_name(parts[:-1]) or "train"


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


def _member_parts(member: zipfile.ZipInfo, archive: Path) -> list[str]:
    name = member.filename
    parts = name.replace("\\", "/").split("/")
    is_absolute = (not parts[0] and any(parts)) or Path(parts[0]).drive  # Dropbox adds an entry that is just `/`
    if ".." in parts or is_absolute:
        raise UserError(f"{archive} holds {name!r}, which would be written outside its folder. Zip the data again.")
    return [part for part in parts if part != "."]


def _open(archive: Path) -> zipfile.ZipFile:
    """Open a zip. Names without an encoding flag are UTF-8 if macOS wrote them, and code page 437 if Windows did."""
    try:
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)


def _extract(archive: Path, folder: Path) -> None:
    with _open(archive) as opened:
        members = [(member, _member_parts(member, archive)) for member in opened.infolist()]
        size = sum(member.file_size for member, _ in members)
        room = min(MAX_UNPACKED_BYTES, max(10**9, MAX_EXPANSION * archive.stat().st_size))
        free = shutil.disk_usage(folder).free
        if size > min(room, free):
            raise UserError(
                f"{archive} unpacks to {size / 1e9:.1f} GB; the limit for it is {room / 1e9:.1f} GB and "
                f"{free / 1e9:.1f} GB are free. Unpack it yourself and give the folder."
            )
        for member, parts in members:
            is_litter = any(_SYSTEM_FILES.fullmatch(part) and part != RECORD_FILE for part in parts)
            if parts and parts[-1] and not is_litter:
                target = folder.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with opened.open(member) as packed, target.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)


def unpack(archive: Path) -> Path:
    """Unpack a zip into the cache, once, and return that folder."""
    status = archive.stat()
    key = hashlib.sha256(repr((archive.resolve(), status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    faults = (zlib.error, NotImplementedError, RuntimeError, EOFError, OSError, UnicodeDecodeError)
    with blaming_input(f"Cannot unpack {archive}", zipfile.BadZipFile, *faults):
        return cached_folder("zips", key, partial(_extract, archive))


@dataclass(frozen=True)
class Listing:
    root: Path
    files: list[Parts]  # sorted
    guesses: frozenset[Parts] = frozenset()  # the label files that `predict` wrote, and that nobody has changed since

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
            subfolders[:] = [name for name in subfolders if not _SYSTEM_FILES.fullmatch(name)]
            parts = path.relative_to(root).parts
            files.extend((*parts, name) for name in names if not _SYSTEM_FILES.fullmatch(name))
        return cls(root, sorted(files))

    @cached_property
    def images(self) -> list[Parts]:
        return list(filter(is_photo, self.files))

    def with_suffix(self, *suffixes: str) -> list[Parts]:
        return [parts for parts in self.files if suffix(parts[-1]) in suffixes]

    def named(self, *names: str) -> list[Parts]:
        return [parts for parts in self.files if parts[-1].lower() in names]

    def without(self, left_out: Iterable[Parts]) -> "Listing":
        left_out = set(left_out)
        return replace(self, files=[parts for parts in self.files if parts not in left_out])

    def path(self, parts: Parts) -> Path:
        return self.root.joinpath(*parts)

    def text(self, parts: Parts) -> str:
        return read_text(self.path(parts))

    def json(self, parts: Parts) -> Any:
        path = self.path(parts)
        if path.is_file() and path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES // 2**20} MiB. Split it into several.")
        return read_json(path)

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
    return f"{'several images match' if found else 'there is no image'} {path!r}"


def photos_left_out(images: Iterable[Parts], used: Container[Parts], where: str) -> list[str]:
    left = [shown(parts) for parts in images if parts not in used]
    return [f"{len(left)} photos are not in {where}, and are left out: {some(left, 3)}."] if left else []
