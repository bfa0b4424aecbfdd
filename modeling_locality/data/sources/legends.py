"""Finds the files that name the classes of masks, such as `classes.txt`, `id2label.json` or CVAT's `labelmap.txt`."""

import re

from ...core.errors import UserError, some
from ...core.files import LEGEND_FILE
from ...core.storage import read_text
from ..classes.class_files import read_class_names
from ..classes.color_maps import read_color_map
from ..decoding.photos import PHOTO_SUFFIXES
from ..options import DataOptions
from ..records import Legend, Source
from .listing import Listing, shown, suffix, wrapper_depth

_CLASS_LISTS = ("classes.txt", "class_names.txt", "id2label.json")
_LEGEND_NAME = re.compile(
    r"(classes|id2label|label2id|colou?rs|(class|label|colou?r)[-_]?(map|dict|names|colou?rs)\w*)\.(txt|csv|json)"
    r"|labels\.txt"
)
_HAS_COLORS = re.compile(r'#[0-9a-f]{6}|(\d[\d.e+]*[ \t,;:"]+){2}\d', re.IGNORECASE)


def add_class_list(source: Source, listing: Listing, options: DataOptions) -> None:
    """Take the class names from a list at the top of the data, or from Roboflow's list in each split."""
    top = wrapper_depth(listing.images) + 1
    lists = [parts for parts in listing.named(_CLASS_LISTS) if len(parts) <= top][:1] or listing.named(["_classes.csv"])
    found = [read_class_names([str(listing.path(parts))], options.normalize_labels) for parts in lists]
    if any(names != found[0] for names in found):
        raise UserError(f"{some(list(map(shown, lists)))} list different classes. Export the splits together.")
    if found:
        source.class_names = found[0]
        source.notices.append(f"Class names come from {shown(lists[0])}.")


def find_legend(listing: Listing, notices: list[str]) -> Legend | None:
    """Return the topmost file that is named like a legend and reads as one. It is used only if it fits the data."""
    top = wrapper_depth(listing.images) + 1
    for parts in sorted(listing.files, key=len):
        # Deeper down, a `legend.csv` belongs to some predictions of ours, and not to the data's own masks.
        if not _LEGEND_NAME.fullmatch(parts[-1].lower()) and (parts[-1] != LEGEND_FILE or len(parts) > top):
            continue
        path = listing.path(parts)
        try:
            if path.suffix.lower() != ".json" and _HAS_COLORS.search(read_text(path)):
                return Legend(shown(parts), str(path), *read_color_map(str(path)))
            names = [name for name in read_class_names([str(path)]) if name != "__ignore__"]  # LabelMe's id -1
            if suffix(re.split(r"[\s,;]", names[-1] if names else "")[0]) not in PHOTO_SUFFIXES:
                return Legend(shown(parts), str(path), names, colors=[])
        except UserError as error:
            notices.append(f"{shown(parts)} is not used. {error}")
    return None
