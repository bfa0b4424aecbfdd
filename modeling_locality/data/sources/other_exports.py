"""Refuses exports that we cannot read, and says which export to choose instead."""

import re

from ...core.errors import UserError
from .listing import Listing, shown

_HEAD_BYTES = 2**16
_FILES_TRIED = 20


def boxes_only(name: str) -> str:
    return (
        f"{name}: there are boxes but no outlines, and a segmenter needs outlines. Export the data as COCO "
        "Segmentation, YOLO segmentation or PNG masks. If only boxes were drawn, the objects must be outlined first."
    )


def refuse_other_exports(listing: Listing) -> None:
    for kind in (".xml", ".json", ".csv"):
        for parts in listing.with_suffix([kind])[:_FILES_TRIED]:
            with listing.path(parts).open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if kind == ".xml" and b"<annotations" in head:
                raise UserError(f"{shown(parts)} is CVAT's own XML. Export the task as COCO 1.0, with its images.")
            if b"<bndbox" in head or (kind == ".csv" and re.match(rb"[^\n]*xmin", head)):
                raise UserError(boxes_only(shown(parts)))
            if kind == ".json" and re.search(rb'"(from_name|polygonlabels|brushlabels|rectanglelabels)"', head):
                raise UserError(
                    f"{shown(parts)} is Label Studio's own JSON. Export polygons as COCO with images, or brush labels "
                    "as PNG."
                )
