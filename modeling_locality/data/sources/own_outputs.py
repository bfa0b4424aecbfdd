"""Tells which files in a data folder we wrote, from the records of our output folders in it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from PIL import ImageColor

from ...core import files
from ...core.errors import blaming_input
from ...core.output_folder import OutputFolder
from ...transforms.masks import color_value
from ..delimited import read_table
from ..records import Legend, Source, clean_name, distinct_names
from .listing import FileFinder, Listing, Parts, is_photo, not_found, shown, split_of_photo, stem

_POLYGON_FOLDERS = (files.LABELME_FOLDER, files.COCO_FOLDER)


@dataclass
class OwnFiles:
    """The files that we wrote among the data.

    Attributes:
        results: Reports, overlays, tables and the like, which are never data.
        masks: The masks that `predict` wrote, by the folder that it wrote to.
        polygons: Its LabelMe and COCO files.
        copies: The copies of the photos that go with those.
        untouched: The masks, polygons, copies and tables of labels that nobody has changed since.
    """

    results: set[Parts] = field(default_factory=set)
    masks: dict[Parts, list[Parts]] = field(default_factory=lambda: defaultdict(list))
    polygons: set[Parts] = field(default_factory=set)
    copies: set[Parts] = field(default_factory=set)
    untouched: set[Parts] = field(default_factory=set)

    def add(self, parts: Parts, output: OutputFolder, name: str) -> None:
        """Sort one file, which has this `name` in its `output` folder."""
        top = name.partition("/")[0]
        if top == files.MASKS_FOLDER:
            self.masks[parts[: -len(name.split("/"))]].append(parts)
        elif top in (*_POLYGON_FOLDERS, files.COCO_FILE):
            (self.copies if is_photo(parts) else self.polygons).add(parts)
        else:
            self.results.add(parts)
        if (parts not in self.results or name == files.LABELS_FILE) and output.owns(name):
            self.untouched.add(parts)


def _folders(listing: Listing) -> set[Parts]:
    innermost = {parts[:-1] for parts in listing.files}
    return {folder[:depth] for folder in innermost for depth in range(len(folder) + 1)}


def find_own_files(listing: Listing) -> OwnFiles:
    own = OwnFiles()
    listed = set(listing.files)
    folders = _folders(listing)
    for folder in folders:
        output = OutputFolder(listing.path(folder))
        for name in output.names:
            if (parts := (*folder, *name.split("/"))) in listed:
                own.add(parts, output, name)
        if not output.names and (*folder, files.LEGEND_FILE) in listed and (*folder, files.OVERLAYS_FOLDER) in folders:
            own.results.update(_unrecorded_pictures(listing, folder, folders))
    root = listing.root.resolve()
    for above in root.parents:  # the data may be a subfolder of an output folder, such as `guessed/labelme`
        inside = root.relative_to(above).parts
        if inside[0] in _POLYGON_FOLDERS:
            output = OutputFolder(above)
            for parts in listing.files:
                if output.wrote(name := "/".join((*inside, *parts))):
                    own.add(parts, output, name)
    return own


def _unrecorded_pictures(listing: Listing, folder: Parts, folders: set[Parts]) -> Iterator[Parts]:
    """Yield the pictures of a prediction folder that was copied without its record. Polygons replace its masks."""
    pictures = [files.OVERLAYS_FOLDER, files.CONFIDENCE_FOLDER]
    if any((*folder, name) in folders for name in _POLYGON_FOLDERS):
        pictures.append(files.MASKS_FOLDER)
    return (parts for parts in listing.images if parts[: len(folder)] == folder and parts[len(folder)] in pictures)


def read_predicted_masks(listing: Listing, own: OwnFiles) -> Iterator[Source]:
    """Pair the masks of each prediction folder with the photos of `listing`, which has none of our other files.

    An untouched mask counts only if its photo is in that folder. A corrected one is paired wherever its photo is.
    """
    for folder, masks in own.masks.items():
        photos = [parts for parts in listing.images if parts not in own.copies]
        nearby = FileFinder([parts for parts in photos if parts[: len(folder)] == folder], with_stems=True)
        copies = FileFinder([parts for parts in own.copies if parts[: len(folder)] == folder], with_stems=True)
        anywhere = FileFinder(photos, with_stems=True)
        splits = defaultdict(list)
        bad_files = []
        for mask in sorted(masks):
            name = "/".join((*mask[len(folder) + 1 : -1], stem(mask)))
            is_guess = mask in own.untouched
            found = nearby.find(name)
            if len(found) != 1 and not is_guess:
                found = copies.find(name) or anywhere.find(name)
            if len(found) == 1:
                splits[split_of_photo(found[0])].append(listing.record(found[0], mask=mask)._replace(is_guess=is_guess))
            elif not is_guess:
                bad_files.append(f"{shown(mask)} has been corrected, but {not_found(name, found)}")
        if splits or bad_files:
            legend = _read_legend(listing, (*folder, files.LEGEND_FILE))
            yield Source(layout="predicted masks", splits=splits, has_masks=True, legend=legend, bad_files=bad_files)


def _read_legend(listing: Listing, parts: Parts) -> Legend | None:
    path = listing.path(parts)
    rows = read_table(path, ["color"]) if path.is_file() else None
    if not rows:
        return None
    with blaming_input(f"{path} is not the legend that `predict` wrote", KeyError, ValueError):
        names = [clean_name(cells["label"].removeprefix("'")) for _, cells in rows]  # it guards against formulas
        colors = [color_value(*ImageColor.getrgb(cells["color"])[:3]) for _, cells in rows]
    return Legend(shown(parts), str(path), distinct_names(names), colors)
