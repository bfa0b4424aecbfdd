"""Reading and writing small files: atomically, with a format version, and with text kept as text."""

import csv
import errno
import io
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .errors import NewerFormat, UserError, blaming_input

FORMAT_VERSION = 1

Json = dict[str, Any]  # an object in a JSON file


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Code pages are not guessed: charset-normalizer 3.5 misread 11 of 18 short lists of labels in Windows-1252.
    """
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from error


def write_text(path: Path, text: str) -> None:
    """Write `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    with blaming_input(f"{path} is not valid JSON", json.JSONDecodeError):
        return json.loads(read_text(path))


def read_record(path: Path) -> dict[str, Any]:
    """Read a file that `write_record` wrote, in this release or an earlier one."""
    record = read_json(path)
    if record.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise NewerFormat(path)
    return record


def record_text(record: Json) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, ensure_ascii=False) + "\n"


def write_record(path: Path, record: Json) -> None:
    write_text(path, record_text(record))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in (header, *rows):
        writer.writerow([f"'{cell}" if _is_formula(cell) else cell for cell in row])
    write_text(path, buffer.getvalue())


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))


def write_failure(error: BaseException, folder: Path) -> str:
    """Say why a write into `folder` failed. Call it before deleting what was written."""
    reason = " ".join(str(error).split())
    number = getattr(error, "errno", None)
    # torch and safetensors raise their own errors, and torch's does not give the system's reason.
    has_no_room = number is None and folder.is_dir() and shutil.disk_usage(folder).free < 2**20
    return "the disk is full" if has_no_room or os.strerror(errno.ENOSPC) in reason else reason
