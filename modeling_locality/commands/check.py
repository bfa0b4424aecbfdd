"""Describes a data set, and lists the problems that would stop training on it."""

import os
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..core.errors import UserError
from ..core.files import CHECK_FILE, SAMPLES_FILE
from ..core.locations import is_local_path
from ..core.options import coerce, parse_options
from ..core.output_folder import OutputFolder
from ..core.storage import write_record
from ..data.checking import Check, CheckRecord, check_data
from ..data.options import DataOptions, MaskOptions
from ..reports.contact_sheet import contact_sheet
from . import NOT_FOR_CHECKING
from .in_memory import data_location

if TYPE_CHECKING:
    import datasets


class Checked(dict[str, Any]):
    """The contents of `check.json`. `samples` is a contact sheet of photos and their labels, if any could be read."""

    def __init__(self, details: Check, samples: Image.Image | None) -> None:
        super().__init__(details.to_dict())
        self.details = details
        self.samples = samples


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
        A dict of `layout`, `splits`, `guesses`, `classes`, `problems` and `notices`. Its `samples` is a picture.
    """
    options["data"] = data_location(data)
    unlabeled_data = coerce("unlabeled_data", data_location(options.pop("unlabeled_data", None)), str | None)
    data_options, masks = parse_options(options, DataOptions, MaskOptions, omit=NOT_FOR_CHECKING)
    output = None if output_dir is None else OutputFolder(output_dir)
    if output is not None:
        output.require_free(CHECK_FILE, SAMPLES_FILE)
    try:
        found = check_data(data_options, masks, unlabeled_data)
    except UserError as error:
        if output is not None and is_local_path(data_options.data):
            output.remove(SAMPLES_FILE)
            record = CheckRecord(layout=None, splits={}, guesses=0, classes={}, problems=[str(error)], notices=[])
            output.write_record(CHECK_FILE, record)
        raise
    result = Checked(found, contact_sheet(found, data_options.ignore_exif))
    if output is not None:
        output.remove(SAMPLES_FILE)
        with output.writing("the check") as stage:
            write_record(stage / CHECK_FILE, result)
            if result.samples is not None:
                result.samples.save(stage / SAMPLES_FILE, quality=90)
    return result
