"""Reads real data that our dependencies ship, so that the demos need no network."""

from importlib.resources import files

import numpy as np
from PIL import Image

from ...core.errors import UserError
from ..records import Record, Source

_PHOTO_NOTICE = (
    "These three photos are only a demonstration: china.jpg by danielbuechele and flower.jpg by vultilion (CC BY 2.0, "
    "shipped with scikit-learn); grace_hopper.jpg by the US Navy (public domain, shipped with Matplotlib)."
)


def read_demo(name: str) -> Source:
    if name == "demo:digits":
        return _digits()
    if name == "demo:photos":
        return _photos()
    raise UserError(f"There is no {name!r}. The demo data sets are demo:digits and demo:photos.")


def _digits() -> Source:
    """Return the UCI optical recognition data (Alpaydin and Kaynak): 1,797 8x8 digits, every fifth for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    splits: dict[str, list[Record]] = {"train": [], "test": []}
    for index, (levels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        image = Image.fromarray((levels * (255 / 16)).round().astype(np.uint8))
        splits["train" if index % 5 else "test"].append(Record(f"digit-{index}", image, str(label)))
    return Source(layout="scikit-learn's digits", splits=splits)


def _photos() -> Source:
    sklearn_images = files("sklearn") / "datasets" / "images"
    portrait = files("matplotlib") / "mpl-data" / "sample_data" / "grace_hopper.jpg"
    paths = [sklearn_images / "china.jpg", sklearn_images / "flower.jpg", portrait]
    records = [Record(path.name, str(path)) for path in paths]
    return Source(layout="sample photos", splits={"test": records}, notices=[_PHOTO_NOTICE])
