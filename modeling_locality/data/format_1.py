"""The options under which earlier releases read data, so that their runs resume on the same images and classes."""

from dataclasses import replace

from .options import DataOptions

_UNREAD_FORMATS = ("apng", "heif", "hif", "j2k", "jp2", "jpf", "jpx", "mpo", "pbm", "pnm", "tga")
_UNREAD_LABELS = ("*/_classes.csv", "*/annotations/trimaps/*")  # Roboflow's class names, and Oxford Pets' masks


def as_format_2(options: DataOptions) -> DataOptions:
    """Return the options under which a run of format 2 reads its data as it did when it was started."""
    return replace(options, follow_descriptions=False)


def as_format_1(options: DataOptions) -> DataOptions:
    """Return the options under which a run of format 1 reads its data as it did when it was started."""
    photo_patterns = [f"*.{suffix}" for suffix in _UNREAD_FORMATS]
    return replace(
        as_format_2(options),
        ignore_patterns=(*photo_patterns, *_UNREAD_LABELS),
        stratify_holdout=False,
        choose_window=False,
        compare_palettes=False,
        normalize_labels=False,
    )
