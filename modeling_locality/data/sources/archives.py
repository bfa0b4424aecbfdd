"""Unpacks a zip into the cache, once."""

import hashlib
import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path

from ...core.errors import UserError, blaming_input
from ...core.locations import cached_folder
from .listing import is_system_file

MAX_UNPACKED_BYTES = 10**12
MAX_EXPANSION = 500  # applies above a gigabyte; images are compressed already, so real data expands far less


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
            if parts and parts[-1] and not any(map(is_system_file, parts)):
                target = folder.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with opened.open(member) as packed, target.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)


def unpack(archive: Path) -> Path:
    """Return the folder that holds the zip's files."""
    status = archive.stat()
    key = hashlib.sha256(repr((archive.resolve(), status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    faults = (zlib.error, NotImplementedError, RuntimeError, EOFError, OSError, UnicodeDecodeError)
    with blaming_input(f"Cannot unpack {archive}", zipfile.BadZipFile, *faults):
        return cached_folder("zips", key, partial(_extract, archive))
