"""Collects the records of every layout whose masks are drawn from shapes, and numbers its classes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from ...core.errors import UserError
from ..decoding.photos import photo_size
from ..decoding.shapes import Canvas, Size, errors_in
from ..options import DataOptions
from ..records import MAX_CLASSES, Drawing, Record, Source, with_background
from .listing import Listing, Parts, photos_left_out, shown, split_of_photo

FORMAT_ERRORS = (TypeError, ValueError, AttributeError, LookupError, OverflowError)  # raised by JSON of another form
Painter = Callable[[Canvas], None]


class DrawnMasks:
    """A data set that is being read. Its masks are drawn when they are needed, by which time the classes are known."""

    def __init__(self, listing: Listing, options: DataOptions) -> None:
        self.listing = listing
        self.options = options
        self.splits: dict[str, dict[Parts, Record]] = defaultdict(dict)
        self.photos: set[Parts] = set()
        self.embedded: dict[Parts, bytes] = {}  # the photos that are stored in their label files
        self.values: dict[str, int] = {}  # the mask value of each class
        self.unmarked = 0  # the mask value outside all shapes
        self.bad_files: list[str] = []
        self.notices: list[str] = []

    def add(
        self, photo: Parts, name: str, paint: Painter | None, split: str | None = None, size: Size | None = None
    ) -> None:
        """Add a photo, whose labels messages call `name`. By default its folders give the split, and it the size."""
        record = Record(shown(photo), self.embedded.get(photo) or str(self.listing.path(photo)))
        if paint:
            record = record._replace(mask=Drawing(name, partial(self._draw, record, name, paint, size)))
        self.splits[split or split_of_photo(photo)][photo] = record
        self.photos.add(photo)

    def is_negative(self, photo: Parts) -> bool:
        """Return whether a photo that the labels do not mention shows only background, and is not just unlabelled."""
        return not self.options.is_sparse and self.listing.record(photo).photo_key not in self.options.unlabeled_photos

    def notice_left_out(self, photos: Iterable[Parts], where: str) -> None:
        """Point out those of the `photos` that were not added, unless they are used as unlabelled data."""
        left = [photo for photo in photos if photo not in self.photos]
        unused = [photo for photo in left if self.listing.record(photo).photo_key not in self.options.unlabeled_photos]
        self.notices += photos_left_out(unused, (), where)

    def _draw(self, record: Record, name: str, paint: Painter, size: Size | None, by_color: bool) -> np.ndarray:
        size = size or photo_size(record.image, record.name, self.options.ignore_exif)
        with errors_in(name):
            canvas = Canvas(size, self.values, self.unmarked)
            paint(canvas)
        return canvas.mask

    def source(self, layout: str, labels: Iterable[str]) -> Source:
        """Return the data set, whose classes are the background and then the `labels`."""
        names = with_background(dict.fromkeys(labels))
        if len(names) > MAX_CLASSES:
            raise UserError(f"The labels have {len(names)} classes, and the limit is {MAX_CLASSES}.")
        self.values |= {name: index for index, name in enumerate(names)}
        splits = {name: [records[photo] for photo in sorted(records)] for name, records in self.splits.items()}
        source = Source(layout=layout, splits=splits, has_masks=True, bad_files=self.bad_files, notices=self.notices)
        source.class_names = names
        source.mask_values = range(len(names))
        source.ignored_values = [255 if len(names) <= 255 else 65535]
        if self.options.is_sparse:
            self.unmarked = source.ignored_values[0]
        return source
