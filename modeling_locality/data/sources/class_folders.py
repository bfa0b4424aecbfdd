"""Reads one folder per class, optionally inside one folder per split."""

from collections import defaultdict

from ...core.errors import some
from ..records import Record, Source, clean_name, find_split_name, split_role
from .listing import Listing, Parts, shown, words_of, wrapper_depth

_DUMMY_CLASSES = ("images", "unknown", "unlabeled", "unlabelled")


def _subfolders(images: list[Parts]) -> dict[str, set[str]]:
    """Return the names of the folders in each top folder. A folder called `images` is no class, and is left out."""
    subfolders: dict[str, set[str]] = {}
    for parts in images:
        if len(parts) > 1:
            names = subfolders.setdefault(parts[0], set())
            if len(parts) > 2 and parts[1].lower() != "images":
                names.add(parts[1])
    return subfolders


def _has_split_folders(images: list[Parts]) -> bool:
    """Return whether the top folders are splits. A class may be called `train` too, so a name alone does not decide."""
    subfolders = _subfolders(images)
    like_splits = [names for top, names in subfolders.items() if split_role(top)]
    others = [names for top, names in subfolders.items() if not split_role(top)]
    if (like_splits and not others) or sum(map(bool, like_splits)) > 1:
        return True
    # Classes may all hold the same few subfolders, such as `day` and `night`, but they then outnumber those.
    return any(len(names) >= max(len(others), 2) and names.issuperset(set().union(*others)) for names in like_splits)


def _simplify_split_folders(images: list[Parts]) -> list[Parts]:
    """Rewrite `seg_train/seg_train/cat/1.jpg` or `train_images/cat/1.jpg` as `train/cat/1.jpg`, if those are splits."""
    simplified = [parts[1:] if len(parts) > 3 and parts[0] == parts[1] else parts for parts in images]
    subfolders = _subfolders(simplified)
    split_names = {top: find_split_name(words_of(top)) or top for top in subfolders}
    roles = list(filter(None, map(split_role, split_names.values())))
    train_has_classes = any(subfolders[top] and split_role(name) == "train" for top, name in split_names.items())
    if train_has_classes and len(set(roles)) == len(roles) > 1:
        return [(split_names.get(parts[0], parts[0]), *parts[1:]) for parts in simplified]
    if subfolders and all(subfolders.values()) and len(roles) == len(subfolders):
        return simplified
    return images


def _remove_dummy_labels(splits: dict[str, list[Record]]) -> None:
    """Remove the labels of a split that lies in one dummy folder, as Kaggle's and Tiny-ImageNet's test splits do."""
    for name, records in splits.items():
        labels = {str(record.label).lower() for record in records}
        if len(labels) > 1 or not labels <= {*_DUMMY_CLASSES, name.lower()}:
            continue
        elsewhere: set[str] = set()
        for other in splits.keys() - {name}:
            elsewhere.update(str(record.label).lower() for record in splits[other])
        if labels == {"images"} or not labels & elsewhere:
            splits[name] = [record._replace(label=None) for record in records]


def read_class_folders(listing: Listing) -> Source:
    """Read `[split/]class/.../image`. An image that is in no class folder has no label."""
    depth = wrapper_depth(listing.images)
    paths = _simplify_split_folders([parts[depth:] for parts in listing.images])
    has_splits = _has_split_folders(paths)
    splits: dict[str, list[Record]] = defaultdict(list)
    bad_files = []
    nested = set()
    for parts, (*folders, _) in zip(listing.images, paths, strict=True):
        if has_splits and not folders:
            bad_files.append(f"{shown(parts)} is outside the split folders")
            continue
        split = folders.pop(0) if has_splits else "train"
        if len(folders) > 1 and folders[1].lower() != "images":
            nested.add(shown(tuple(folders[:2])))
        splits[split].append(listing.record(parts, clean_name(folders[0]) if folders else None))
    if has_splits:
        _remove_dummy_labels(splits)

    tiny_imagenet_files = listing.named("val_annotations.txt")  # Tiny-ImageNet lists its validation labels here
    if tiny_imagenet_files:
        rows = map(str.split, listing.text(tiny_imagenet_files[0]).splitlines())
        labels = {cells[0]: cells[1] for cells in rows if len(cells) > 1}
        for name in splits:
            if split_role(name) == "validation":
                for index, record in enumerate(splits[name]):
                    splits[name][index] = record._replace(label=labels.get(record.name.split("/")[-1], record.label))
        return Source(layout="Tiny-ImageNet's layout", splits=splits, bad_files=bad_files)
    source = Source(layout="class folders", splits=splits, bad_files=bad_files)
    if source.class_names is None:
        source.layout = "images without labels"
    elif nested:
        source.notices.append(
            f"The classes are the outer folders ({some(source.class_names)}), so the folders in them, such as "
            f"{some(sorted(nested), 3)}, are no classes. If they should be, move them up a level."
        )
    return source
