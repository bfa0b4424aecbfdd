"""Checking a data set."""

from pathlib import Path

from ..core.errors import UserError
from ..core.files import CHECK_FILE, SAMPLES_FILE
from ..core.locations import is_local_path
from ..core.output_folder import OutputFolder
from ..core.storage import write_record
from ..data.checking import Check, check_data
from ..data.options import DataOptions, MaskOptions
from ..reports.contact_sheet import contact_sheet


def check(data: DataOptions, masks: MaskOptions, output_dir: Path) -> tuple[Check, Path | None]:
    """Write `check.json`. Return what the data holds and what would go wrong, and the sheet of samples if any."""
    output = OutputFolder(output_dir)
    output.require_free(CHECK_FILE, SAMPLES_FILE)
    try:
        found = check_data(data, masks)
    except UserError as error:
        if is_local_path(data.data):
            output.remove(SAMPLES_FILE)
            output.write_record(CHECK_FILE, {"layout": None, "splits": {}, "classes": {}, "problems": [str(error)]})
        raise
    sheet = contact_sheet(found, data.ignore_exif)
    output.remove(SAMPLES_FILE)
    with output.writing("the check") as stage:
        write_record(stage / CHECK_FILE, found.to_dict())
        if sheet is not None:
            sheet.save(stage / SAMPLES_FILE, quality=90)
    return found, None if sheet is None else output.path / SAMPLES_FILE
