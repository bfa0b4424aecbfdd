"""`check`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..core.errors import UserError
from ..core.files import CHECK_FILE, SAMPLES_FILE
from ..core.locations import is_local_path
from ..core.output_folder import OutputFolder
from ..core.storage import write_record
from ..data.checking import Check, check_data
from ..data.options import DataOptions, MaskOptions
from ..reports.contact_sheet import contact_sheet
from .in_memory import data_location
from .options import require_known, values_of

if TYPE_CHECKING:
    import datasets

NOT_FOR_CHECKING = ("data", "check_data", "max_train_samples", "max_eval_samples")


class Checked(dict[str, Any]):
    """What `check.json` holds. `samples` is a sheet of photos with their labels, if any could be read."""

    def __init__(self, details: Check, samples: Image.Image | None) -> None:
        super().__init__(details.to_dict())
        self.details, self.samples = details, samples


def check(
    data: "str | os.PathLike | datasets.Dataset | datasets.DatasetDict",
    *,
    output_dir: str | os.PathLike | None = None,
    **options: Any,
) -> Checked:
    """Say what a data set holds and what would stop training on it, as `locality check` does.

    Args:
        data: A Hub id, a folder, a zip, or a `Dataset` or `DatasetDict`.
        output_dir: Also write `check.json` and the sheet of samples here.
        options: The command's other flags, such as `ignore_index` or `class_names`.

    Returns:
        A dict of `layout`, `splits`, `classes`, `problems` and `notices`, whose attribute `samples` is a picture.
    """
    require_known(options, DataOptions, MaskOptions, omit=NOT_FOR_CHECKING)
    reading = DataOptions(**values_of(DataOptions, options | {"data": data_location(data)}))
    output = None if output_dir is None else OutputFolder(Path(output_dir))
    if output is not None:
        output.require_free(CHECK_FILE, SAMPLES_FILE)
    try:
        found = check_data(reading, MaskOptions(**values_of(MaskOptions, options)))
    except UserError as error:
        if output is not None and is_local_path(reading.data):
            output.remove(SAMPLES_FILE)
            output.write_record(CHECK_FILE, {"layout": None, "splits": {}, "classes": {}, "problems": [str(error)]})
        raise
    result = Checked(found, contact_sheet(found, reading.ignore_exif))
    if output is not None:
        output.remove(SAMPLES_FILE)
        with output.writing("the check") as stage:
            write_record(stage / CHECK_FILE, result)
            if result.samples is not None:
                result.samples.save(stage / SAMPLES_FILE, quality=90)
    return result
