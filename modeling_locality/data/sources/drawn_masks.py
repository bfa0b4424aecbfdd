"""Collects the records of every layout whose masks are drawn from shapes, and numbers its classes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ...core.errors import UserError
from ..decoding.photos import photo_size
from ..decoding.shapes import Canvas, Size, errors_in
from ..options import DataOptions
from ..records import CLASSES_KEY, MAX_CLASSES, Drawing, Record, Source, background_id, class_name, is_background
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
        self.declared: dict[Parts, list[str]] = {}  # the model's classes, for each photo that `predict` labelled
        self.clicked: set[Parts] = set()  # the photos whose shapes are all points
        self.guesses: set[Parts] = set()  # the files that say themselves that they are untouched predictions
        self.background = 0  # the mask value of the background
        self.ignored = 255  # the mask value of unlabelled pixels
        self.bad_files: list[str] = []
        self.notices: list[str] = []

    def add(
        self,
        photo: Parts,
        file: Parts,
        paint: Painter | None,
        split: str | None = None,
        size: Size | None = None,
        name: str | None = None,
    ) -> None:
        """Add a photo whose labels are in `file`. By default, messages name that file and folders give the split."""
        name = name or shown(file)
        record = Record(shown(photo), self.embedded.get(photo) or str(self.listing.path(photo)))
        if paint:
            drawing = Drawing(name, partial(self._draw, photo, record, name, paint, size))
            record = record._replace(mask=drawing, is_guess=file in self.guesses or file in self.listing.guesses)
        self.splits[split or split_of_photo(photo)][photo] = record
        self.photos.add(photo)

    def declare(self, photo: Parts, content: Mapping[str, Any], file: str) -> None:
        """Note the model's classes, if `predict` wrote the JSON `content` that labels this photo."""
        names = content.get(CLASSES_KEY, [])
        if not isinstance(names, list):
            raise UserError(f"`{CLASSES_KEY}` in {file} must be a list of class names")
        if names:
            self.declared[photo] = [class_name(name, file) for name in names]

    def is_negative(self, photo: Parts) -> bool:
        """Return whether a photo that the labels do not mention shows only background, and is not just unlabelled."""
        return not self.options.is_sparse and self.listing.record(photo).photo_key not in self.options.unlabeled_photos

    def notice_left_out(self, photos: Iterable[Parts], where: str) -> None:
        """Point out those of the `photos` that were not added, unless they are used as unlabelled data."""
        left = [photo for photo in photos if photo not in self.photos]
        unused = [photo for photo in left if self.listing.record(photo).photo_key not in self.options.unlabeled_photos]
        self.notices += photos_left_out(unused, (), where)

    def _unmarked(self, photo: Parts) -> int:
        """Return the mask value outside all shapes. `predict` leaves out the background, if its model has one."""
        if photo in self.declared:
            return self.background if any(map(is_background, self.declared[photo])) else self.ignored
        return self.ignored if self.options.is_sparse or photo in self.clicked else self.background

    def _draw(
        self, photo: Parts, record: Record, name: str, paint: Painter, size: Size | None, by_color: bool
    ) -> np.ndarray:
        size = size or photo_size(record.image, record.name, self.options.ignore_exif)
        with errors_in(name):
            canvas = Canvas(size, self.values, self._unmarked(photo))
            paint(canvas)
        return canvas.mask

    def _class_names(self, labels: list[str]) -> list[str]:
        """Return the models' classes and then the other `labels`. A background that the models lack comes first."""
        declared = list(dict.fromkeys(chain.from_iterable(self.declared.values())))
        background = next(filter(is_background, declared), "background")
        names = [background if is_background(name) else name for name in declared + labels]
        labelled = {photo for records in self.splits.values() for photo, record in records.items() if record.mask}
        needs_none = bool(labelled) and labelled <= self.declared.keys() | self.clicked
        if background not in declared and (background in names or not needs_none):
            names.insert(0, background)
        return list(dict.fromkeys(names))

    def source(self, layout: str, labels: list[str]) -> Source:
        """Return the data set, whose shapes have these `labels`."""
        names = self._class_names(labels)
        if len(names) > MAX_CLASSES:
            raise UserError(f"The labels have {len(names)} classes, and the limit is {MAX_CLASSES}.")
        self.background = background_id(names) or 0
        self.ignored = 255 if len(names) <= 255 else 65535
        self.values |= dict.fromkeys(filter(is_background, labels), self.background)
        self.values |= {name: index for index, name in enumerate(names)}
        splits = {name: [records[photo] for photo in sorted(records)] for name, records in self.splits.items()}
        source = Source(layout=layout, splits=splits, has_masks=True, bad_files=self.bad_files, notices=self.notices)
        source.class_names = names
        source.mask_values = range(len(names))
        source.ignored_values = [self.ignored]
        return source
