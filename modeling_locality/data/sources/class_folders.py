"""Reading a listing as one folder per class."""

import re
from collections import defaultdict

from ..records import Record, Source, clean_name, labelled_source, split_role
from .listing import Listing, Parts, wrapper_depth


def _holds_splits(images: list[Parts]) -> bool:
    """Whether the top folders are splits. A class may be called `train` too, so its name alone does not decide."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for parts in images:
        if len(parts) > 1:
            subfolders[parts[0]].update(name for name in parts[1:-1][:1] if name.lower() != "images")
    named = [name for name in subfolders if split_role(name)]
    nested = [name for name in named if subfolders[name]]
    if named and len(named) == len(subfolders):
        return True
    if len(nested) > 1:
        return True
    others = [names for name, names in subfolders.items() if name not in named]
    # Classes that all hold the same few subfolders (`day`, `night`) outnumber those; splits do not outnumber classes.
    return any(
        len(subfolders[name]) >= len(others) and all(names <= subfolders[name] for names in others)
        for name in nested
        if len(subfolders[name]) > 1
    )


def _plain_folders(images: list[Parts]) -> list[Parts]:
    """`seg_train/seg_train/cat/1.jpg` and `train_images/cat/1.jpg`, beside their like, as `train/cat/1.jpg`."""
    plain = [parts[1:] if len(parts) > 3 and parts[0] == parts[1] else parts for parts in images]
    tops = {parts[0] for parts in plain if len(parts) > 1}
    words = {top: next((word for word in re.split(r"[-_ .]", top) if split_role(word)), top) for top in tops}
    nested = {parts[0] for parts in plain if len(parts) > 2 and parts[1].lower() != "images"}
    roles = [split_role(word) for word in words.values() if split_role(word)]
    has_nested_train = any(split_role(words[top]) == "train" for top in nested)
    if has_nested_train and len(set(roles)) == len(roles) > 1:
        return [(words.get(parts[0], parts[0]), *parts[1:]) for parts in plain]
    return plain if nested and tops == nested and len(roles) == len(tops) else images


def read_class_folders(listing: Listing) -> Source:
    """`[split/]class/.../image`. Images with no class folder above them have no label."""
    images = listing.images()
    depth = wrapper_depth(images)
    plain = _plain_folders([parts[depth:] for parts in images])
    has_splits = _holds_splits(plain)
    splits: dict[str, list[Record]] = defaultdict(list)
    strays = []
    for parts, (*folders, _) in zip(images, plain, strict=True):
        if has_splits and not folders:
            strays.append(f"{'/'.join(parts)} is outside the split folders")
            continue
        split, below = (folders[0], folders[1:]) if has_splits else ("train", folders)
        splits[split].append(listing.record(parts, clean_name(below[0]) if below else None))
    # Kaggle and Tiny-ImageNet put an unlabelled split in one dummy folder.
    for name, records in splits.items():
        labels = {str(record.label).lower() for record in records}
        if has_splits and len(labels) == 1 and labels <= {"images", "unknown", "unlabeled", "unlabelled", name.lower()}:
            elsewhere = {str(r.label).lower() for other in splits if other != name for r in splits[other]}
            if not labels & elsewhere or labels == {"images"}:
                splits[name] = [record._replace(label=None) for record in records]
    source = labelled_source("class folders", splits)
    if source.class_names is None:
        source.layout = "images without labels"
    source.bad_files = strays
    return source
