"""Read data as the first release did, so that its runs resume and are scored on the same images."""

import dataclasses

from .options import DataOptions


def as_format_1(options: DataOptions) -> DataOptions:
    """Return the options under which a run of format 1 reads its data as it did when it was started."""
    return dataclasses.replace(options, data_version=1)
