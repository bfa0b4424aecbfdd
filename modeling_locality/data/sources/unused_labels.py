"""Refuses to take folders for classes when the data's real labels would go unused.

Any folder of images can be read as class folders, so that reading is only trusted if nothing speaks against it: the
folders' names, images that look like masks, or files that label the photos in another way.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

from ...core.errors import UserError, some
from ...core.files import LABELS_FILE
from ..records import Record, Source, find_split_name, split_role
from .listing import Listing, Parts, shown, stem, suffix
from .mask_folders import MASK_WORDS, PHOTO_WORDS, distinct_values

BOXES_ONLY = (
    "there are boxes but no outlines, and a segmenter needs outlines. Export the data as COCO Segmentation, YOLO "
    "segmentation or PNG masks. If only boxes were drawn, the objects must be outlined first."
)
_PAIR_THEM = "Put the photos in `images/` and masks with the same stems in `masks/`"
_EXPORT = "Export the labels as COCO Segmentation, YOLO segmentation or PNG masks."
_GIVE_TABLE = "Give a table of class labels as the data, with `--image_column` and `--label_column` if needed."
_UNUSED = f"it labels the photos, and would go unused. {_GIVE_TABLE} Export outlines as COCO, YOLO or PNG masks."
# The first pattern that a file matches says what it holds. A tool's own format is always a file of labels.
_TOOLS = {
    r'"_via_|shape_attributes': "this is the VGG Image Annotator's (VIA) own format. Export it as COCO.",
    r'"(from_name|polygonlabels|brushlabels|rectanglelabels)"': (
        "this is Label Studio's own JSON. Export polygons as COCO with images. For brush labels, also export them as "
        "PNG, and keep those files beside this one and the photos."
    ),
    r"<annotations\b": "this is CVAT's own XML. Export the task as COCO 1.0, with its images.",
    r'"(classTitle|geometryType)"': f"this is Supervisely's own JSON. {_EXPORT}",
    r'"FeatureCollection"': f"this is GeoJSON. Rasterise it on each photo's grid. {_PAIR_THEM}.",
}
_FORMATS = _TOOLS | {
    r'<poly(gon|line)|"(polygon|points|segmentation|rle)"\s*:\s*[\[{]\s*[^\]\s]': (
        f"there are outlines in a format that is not read. {_EXPORT}"
    ),
    r'<bndbox|"bbox"|\A.*\bx_?min\b': BOXES_ONLY,
}
_TABLES = (".csv", ".tsv")
_LABEL_FILE_NAME = re.compile("train|label|annot|truth|instances|_classes", re.IGNORECASE)
_LABEL_WORDS = r"labels?|class(es)?|categor(y|ies)|target|species|breed|diagnosis|dx|level|tags|encodedpixels|rle|mask"
_LABEL_HEADER = re.compile(rf"(?<![a-z])({_LABEL_WORDS})(_?id)?(?![a-z])", re.IGNORECASE)
_LABEL_FIELD = re.compile(rf'"({_LABEL_WORDS})(_?name)?"\s*:\s*\[?\s*"|<({_LABEL_WORDS})>', re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(?<![a-z])({MASK_WORDS})(?![a-z])", re.IGNORECASE)
_MAX_MASK_VALUES = 32
_FILLER_WORDS = ("data", "set", "dir", "all", "raw", "png", "jpg", "tif", "v", "part", "sample")
_FILES_TRIED = 20  # of each type
_BYTES_READ = 2**18  # from each end of a file


def require_no_unused_labels(source: Source, listing: Listing, wants_masks: bool) -> None:
    """Raise a `UserError` that names what was found, if `source` is not just class folders or unlabelled photos."""
    records: list[Record] = list(chain.from_iterable(source.splits.values()))
    has_classes = len(source.class_names or ()) > 1
    objection = _find_label_file(listing, records, may_agree=has_classes and not wants_masks)
    objection = objection or _find_masks(listing, records) or (_judge_folder_names(source) if has_classes else None)
    if objection and has_classes and not wants_masks:
        objection += (
            f" If the folders ({some(source.class_names or ())}) are the classes, list them in `--class_names`."
        )
    if objection:
        raise UserError(objection)


def _judge_folder_names(source: Source) -> str | None:
    """Object to folders that are named for what they store, such as `train_images`, and not for a class."""
    names = source.class_names or []
    storage = []
    roles = set()
    for name in names:
        words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLER_WORDS]
        roles.add(split_role(find_split_name(words)))
        if words and all(split_role(word) or re.fullmatch(f"{PHOTO_WORDS}|{MASK_WORDS}", word) for word in words):
            storage.append(name)
    has_image_folder = any(re.search("images|img", name, re.IGNORECASE) for name in storage)
    are_splits = len(source.splits) == 1 and len(roles) > 1 and None not in roles
    if has_image_folder or are_splits or storage == names:
        return (
            f"The folders {some(names)} are not taken for classes, since a name such as {(storage or names)[0]!r} is "
            f"that of a split, or of photos or masks. {_PAIR_THEM}, or use one folder per class. {_GIVE_TABLE}"
        )
    return None


def _cores(name: str) -> set[str]:
    """Return a stem whole, and without its first word or its last one or two. A photo and its mask share one."""
    patterns = (r"^[^-_. ]*[-_. ]", r"[-_. ][^-_. ]*$", r"([-_. ][^-_. ]*){2}$")
    return {name, *(re.sub(pattern, "", name) for pattern in patterns)}


def _find_masks(listing: Listing, records: list[Record]) -> str | None:
    """Object to a large group of images that have few values and are named after photos, or lie in a mask folder."""
    candidates = listing.with_suffix(".png", ".tif", ".tiff", ".bmp", ".gif", ".npy")  # masks are stored without loss
    if not candidates:
        return None
    label_of = {record.name: record.label or "" for record in records}
    by_core: dict[str, list[Parts]] = defaultdict(list)
    for parts in listing.images:
        for core in _cores(stem(parts)):
            by_core[core].append(parts)
    groups: dict[tuple[str, str], list[tuple[Parts, Parts]]] = defaultdict(list)  # (mask, photo), by folder and affix
    for parts in candidates:
        label = label_of.get(shown(parts), "")
        for core in sorted(_cores(stem(parts))):
            photos = by_core[core][:1] + by_core[core][-1:]
            if _MASK_FOLDER.search(label):
                photos += [listing.images[0], listing.images[-1]]
            photos.sort(key=lambda other: other[:-1] == parts[:-1])  # its own folder may hold other masks of the photo
            photo = next((other for other in photos if other != parts), None)
            if photo:
                groups[label, stem(parts).replace(core, "", 1)].append((parts, photo))
    for pairs in groups.values():
        if 10 * len(pairs) >= len(listing.images):
            sample = pairs[:: 1 + len(pairs) // 4]
            most_values = max(len(distinct_values(listing, mask)) for mask, _ in sample)
            # A photo has many values, or such as no mask can have, which gives an empty set.
            are_photos = (not 0 < len(distinct_values(listing, photo)) <= _MAX_MASK_VALUES for _, photo in sample)
            if 1 < most_values <= _MAX_MASK_VALUES and all(are_photos):
                return f"{len(pairs)} images such as {shown(pairs[0][0])} look like masks. {_PAIR_THEM}, as PNG files."
    return None


def _read_ends(listing: Listing, parts: Parts) -> str:
    """Return the start and the end of a file. Only ASCII words are sought in it, so the encoding hardly matters."""
    path = listing.path(parts)
    if not path.is_file():  # a broken link
        return ""
    with path.open("rb") as file:
        content = file.read(_BYTES_READ)
        file.seek(max(len(content), path.stat().st_size - _BYTES_READ))
        content += file.read()
    return content.replace(b"\0", b"").decode(errors="replace")


def _find_label_file(listing: Listing, records: list[Record], may_agree: bool) -> str | None:
    """Object to files that label the photos, unless they `may_agree` with the class folders and do."""
    classes_of: dict[str, set[str | None]] = defaultdict(set)  # by a photo's file name, and by its stem
    classes = {str(label).casefold().removesuffix("s") for label in {record.label for record in records}}
    objection = None
    for kind in (".xml", ".json", ".jsonl", ".ndjson", ".geojson", *_TABLES):
        files = [parts for parts in listing.with_suffix(kind) if not _holds_predictions(parts)]
        if files and not classes_of:
            for record in records:
                name = record.name.rpartition("/")[2].casefold()
                classes_of[name].add(record.label)
                classes_of[name.rpartition(".")[0]].add(record.label)
        for parts in files[:: 1 + len(files) // _FILES_TRIED]:
            text = re.sub("<folder>.*?</folder>", "", _read_ends(listing, parts))
            advice = next((advice for pattern, advice in _FORMATS.items() if re.search(pattern, text)), None)
            cells = {cell.strip().casefold() for cell in re.split(r"[\"<>,;|\t\r\n]", text)}
            if kind in _TABLES:
                names_photos, agrees = _compare_table(text, classes_of)
                has_labels = _LABEL_HEADER.search(text.partition("\n")[0])
            else:
                mentioned = [re.split(r"[/\\]", cell)[-1] for cell in cells if suffix(cell)]
                names_photos = any(name in classes_of for name in [stem(parts).casefold(), *mentioned])
                agrees = False
                has_labels = _LABEL_FIELD.search(text)
            if not advice and not (names_photos and (has_labels or _LABEL_FILE_NAME.search(parts[-1]))):
                continue
            if may_agree and (agrees or classes & {cell.removesuffix("s") for cell in cells}):
                return None
            if names_photos or not may_agree or advice in _TOOLS.values():
                advice = advice or _UNUSED
                objection = objection or f"{shown(parts)}: {advice}"
    return objection


def _holds_predictions(parts: Parts) -> bool:
    return parts[-1] == LABELS_FILE or "submission" in parts[-1].lower()


def _compare_table(text: str, classes_of: Mapping[str, set[str | None]]) -> tuple[bool, bool]:
    """Return whether most of a table's rows name a photo, and whether one of its columns follows the class folders."""
    lines = [line for line in text.casefold().splitlines() if line.strip()]
    num_named = 0
    pairs: dict[int, set[tuple[str | None, str]]] = defaultdict(set)  # each column's (class folder, cell) pairs
    for line in lines:
        cells = [re.split(r"[/\\]", cell.strip(' "'))[-1] for cell in re.split(r"[,;|\t]", line)]
        classes = next((classes_of[cell] for cell in cells if cell in classes_of), None)
        if classes and len(classes) == 1:
            num_named += 1
            for column, cell in enumerate(cells):
                pairs[column].add((next(iter(classes)), cell))
    agrees = any(len(dict(seen)) == len(seen) and len(set(dict(seen).values())) > 1 for seen in pairs.values())
    return num_named > 0 and 2 * num_named >= len(lines) - 1, agrees
