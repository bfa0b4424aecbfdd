"""Cityscapes: `leftImg8bit/SPLIT/CITY/`, and several files for each photo under `gtFine/`."""

from collections import defaultdict

from ...core.errors import UserError
from ..options import DataOptions
from ..records import Record, Source, mask_source, role_in
from .listing import Listing, Parts, shown, stem

# The 19 classes that the benchmark scores, by their `labelIds` value. It ignores the other values up to 33.
CLASSES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"},
    **{27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}
_MASK_KINDS = ("_gtFine_labelIds", "_gtFine_labelTrainIds", "_gtCoarse_labelIds", "_gtCoarse_labelTrainIds")


def _by_scene(images: list[Parts], ending: str) -> dict[str, Parts]:
    return {stem(parts).removesuffix(ending): parts for parts in images if stem(parts).endswith(ending)}


def read_cityscapes(listing: Listing, options: DataOptions) -> Source | None:
    images = listing.images()
    kind = next((kind for kind in _MASK_KINDS if _by_scene(images, kind)), None)
    if kind is None:
        return None
    photos, masks = _by_scene(images, "_leftImg8bit"), _by_scene(images, kind)
    if not photos:
        raise UserError("These are Cityscapes' labels alone. Unpack `leftImg8bit` beside them, and give that folder.")
    splits: dict[str, list[Record]] = defaultdict(list)
    for scene, parts in photos.items():
        split = "train_extra" if "train_extra" in parts else role_in(reversed(parts[:-1])) or "train"
        # The test split's masks mark only the car's own bonnet and the border.
        splits[split].append(listing.record(parts, mask=None if split == "test" else masks.get(scene)))
    source = mask_source("Cityscapes' layout", splits)
    source.class_names, source.mask_values = list(CLASSES.values()), list(CLASSES)
    source.ignored_values = [*(value for value in range(34) if value not in CLASSES), 255]
    if kind.endswith("TrainIds"):
        source.mask_values, source.ignored_values = range(len(CLASSES)), [255]
    source.bad_files = [f"{shown(parts)} has no photo" for scene, parts in masks.items() if scene not in photos]
    return source
