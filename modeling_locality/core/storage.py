"""Reads and writes text, JSON and CSV files. Writes are atomic, and our JSON records carry a format version."""

import csv
import errno
import io
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import NewerFormat, UserError

FORMAT_VERSION = 1


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Other encodings are refused, because guessing one often garbles a short file such as a list of class names.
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
    """Write `path` atomically, so that a crash leaves either the old file or the complete new one."""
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


def _parse_integer(digits: str) -> int:
    if len(digits) > sys.float_info.max_10_exp:  # any later arithmetic with a float would overflow
        raise ValueError(f"it holds a number of {len(digits)} digits.")
    return int(digits)


def parse_json(text: str, source: object) -> Any:
    """Parse JSON text. If that fails, raise a `UserError` that names `source`."""
    try:
        return json.loads(text, parse_int=_parse_integer)
    except RecursionError:
        raise UserError(f"{source} is nested too deeply to be read as JSON.") from None
    except ValueError as error:
        raise UserError(f"{source} is not valid JSON: {error}") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_record(path: Path) -> Any:
    """Read a file that `write_record` wrote, in this release or an earlier one."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format_version", 1), int):
        raise UserError(f"{path} is not a record that modeling-locality wrote.")
    if record.get("format_version", 1) > FORMAT_VERSION:
        raise NewerFormat(path)
    return record


def record_text(record: Mapping[str, object]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, ensure_ascii=False) + "\n"


def write_record(path: Path, record: Mapping[str, object]) -> None:
    write_text(path, record_text(record))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text([header, *rows]))


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(csv_cell, row) for row in rows)
    return buffer.getvalue()


def csv_cell(cell: object) -> str:
    """Return a cell's text. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{cell}"
    return "" if cell is None else str(cell)


def write_failure(error: BaseException, folder: Path) -> str:
    """Return why a write into `folder` failed. It looks at the free space, so call it before cleaning up."""
    reason = " ".join(str(error).split())
    has_errno = getattr(error, "errno", None) is not None
    # torch's write errors carry no errno and no reason, so a nearly full disk is taken to be the cause.
    has_no_room = not has_errno and folder.is_dir() and shutil.disk_usage(folder).free < 2**20
    return "the disk is full" if has_no_room or os.strerror(errno.ENOSPC) in reason else reason
