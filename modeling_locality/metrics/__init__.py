"""Attention distance, accuracy and IoU, computed batch by batch, and their modules for the `evaluate` library."""

from pathlib import Path

from ..core.errors import UserError

_MODULES = ("attention_locality", "segmentation_iou")


def metric_path(name: str) -> str:
    """Return the local folder that `evaluate.load` takes, for `"attention_locality"` or `"segmentation_iou"`."""
    if name not in _MODULES:
        raise UserError(f"There is no metric {name!r}; choose from {', '.join(_MODULES)}.")
    return str(Path(__file__).parent / "evaluate_modules" / name)
