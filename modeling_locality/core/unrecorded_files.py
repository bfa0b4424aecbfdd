"""Recognises our files by their contents, in a folder without a record: one of format 1, or a partial copy."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..models import MODEL_TYPES
from . import files

# Maps each of our JSON files to the keys that it always has, and to the files that are written along with it.
_RECORDS: dict[str, tuple[set[str], tuple[str, ...]]] = {
    files.RUN_FILE: ({"recipe", "conditions"}, (files.RECIPE_FILE,)),
    files.RUN_RESULTS_FILE: ({"train_runtime"}, ()),
    files.HISTORY_FILE: ({"evaluations"}, ()),
    files.METRICS_FILE: (set(), files.ANALYSIS_FILES),
    files.SCORES_FILE: (set(), ()),
    files.EXPORT_FILE: ({"preprocessing"}, (files.ONNX_FILE, files.ONNX_WEIGHTS_FILE)),
    files.CHECK_FILE: ({"layout", "problems"}, (files.SAMPLES_FILE,)),
}
_OUR_COLORS = bytes.fromhex("1f77b4ff7f0e")  # the start of a predicted mask's palette
_PNG_DEPTH = slice(24, 25)  # the byte of a PNG's header that holds its bit depth


def _first_bytes(path: Path, size: int = 256) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_first_bytes(path, 2**26))
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _patterns(folder: Path) -> Iterator[str]:
    for name, (keys, companions) in _RECORDS.items():
        if _json(folder / name).keys() >= {"format_version", *keys}:
            yield from (name, *companions)
    if _json(folder / files.CONFIG_FILE).get("model_type") in MODEL_TYPES:
        yield from (*files.MODEL_FILES, files.TRAINER_STATE_FILE, files.CARD_PLOT_FILE)
        if (folder / "block.py").exists():  # every model of formats 1 and 2 has this module
            yield from files.OLD_CODE_FILES
    if b"<title>Model report</title>" in _first_bytes(folder / files.REPORT_FILE, 512):
        yield from files.REVIEW_FILES
    if _first_bytes(folder / files.SUMMARY_CSV_FILE).startswith(b"condition,"):
        yield from files.STUDY_FILES
    if _first_bytes(folder / files.LABELS_FILE).startswith((b"file,label,score", b"file,mean_confidence,pixels_")):
        yield files.LABELS_FILE
    if _first_bytes(folder / files.SAMPLES_FILE).startswith(b"\xff\xd8") and len(list(folder.iterdir())) == 1:
        yield files.SAMPLES_FILE


def _predicted_masks(folder: Path) -> Iterator[Path]:
    if not _first_bytes(folder / files.LEGEND_FILE).startswith(b"id,label,color\r\n0,"):
        return
    yield folder / files.LEGEND_FILE
    overlays = folder / files.OVERLAYS_FOLDER
    for overlay in overlays.rglob("*.jpg"):
        mask = folder / files.MASKS_FOLDER / overlay.relative_to(overlays).with_suffix(".png")
        if _OUR_COLORS in _first_bytes(mask) or _first_bytes(mask)[_PNG_DEPTH] == bytes([16]):
            yield from (mask, overlay)


def unrecorded_own_files(folder: Path) -> set[str]:
    """Return the relative names of the files in `folder` that look like our own output."""
    paths = list(_predicted_masks(folder))
    for manifest in folder.glob(f"{files.CHECKPOINT_PREFIX}*/{files.CHECKPOINT_MANIFEST_FILE}"):
        content = _json(manifest)
        if content.keys() >= {"format_version", "files"}:
            paths += [manifest.parent / name for name in [manifest.name, *content["files"]]]
    for pattern in _patterns(folder):
        paths += folder.glob(pattern)
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
