"""Checking a data set."""

from pathlib import Path

from ..core.files import SAMPLES_FILE
from ..data.checking import Check, check_data
from ..data.options import DataOptions, MaskOptions
from ..reports.contact_sheet import contact_sheet


def check(data: DataOptions, masks: MaskOptions, output_dir: Path) -> tuple[Check, Path | None]:
    """Return what the data holds and what would go wrong, and the sheet of samples if there are any."""
    found = check_data(data, masks)
    sheet = contact_sheet(found, data.ignore_exif)
    if sheet is None:
        return found, None
    output_dir.mkdir(parents=True, exist_ok=True)
    sheet.save(output_dir / SAMPLES_FILE, quality=90)
    return found, output_dir / SAMPLES_FILE
