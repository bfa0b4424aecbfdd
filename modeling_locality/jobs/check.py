"""Checking a data set."""

from pathlib import Path

from ..core.errors import UserError
from ..core.files import CHECK_FILE, SAMPLES_FILE
from ..core.locations import is_local_path
from ..core.storage import write_record
from ..data.checking import Check, check_data
from ..data.options import DataOptions, MaskOptions
from ..reports.contact_sheet import contact_sheet


def check(data: DataOptions, masks: MaskOptions, output_dir: Path) -> tuple[Check, Path | None]:
    """Write `check.json`. Return what the data holds and what would go wrong, and the sheet of samples if any."""
    try:
        found = check_data(data, masks)
    except UserError as error:
        if is_local_path(data.data):
            write_record(
                output_dir / CHECK_FILE, {"layout": None, "splits": {}, "classes": {}, "problems": [str(error)]}
            )
        raise
    write_record(output_dir / CHECK_FILE, found.to_dict())
    sheet = contact_sheet(found, data.ignore_exif)
    if sheet is None:
        return found, None
    sheet.save(output_dir / SAMPLES_FILE, quality=90)
    return found, output_dir / SAMPLES_FILE
