"""Tiny-ImageNet's own layout."""

from pathlib import Path

from ...core.storage import read_text
from ..records import Source, labelled_source, split_role
from .class_folders import read_class_folders
from .listing import Listing

TINY_IMAGENET_FILE = "val_annotations.txt"


def read_tiny_imagenet(listing: Listing) -> Source:
    """Class folders for training, and one tab-separated file for the validation labels."""
    path = Path(listing.path(listing.named([TINY_IMAGENET_FILE])[0]))
    lines = (line.split() for line in read_text(path).splitlines())
    labels = {cells[0]: cells[1] for cells in lines if len(cells) > 1}
    found = read_class_folders(listing)
    splits = {
        name: [
            record._replace(label=labels.get(record.name.rpartition("/")[2], record.label))
            if split_role(name) == "validation"
            else record
            for record in records
        ]
        for name, records in found.splits.items()
    }
    source = labelled_source("Tiny-ImageNet's layout", splits)
    source.bad_files = found.bad_files
    return source
