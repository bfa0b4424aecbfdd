"""Small data sets on disk, and a recipe for them."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from modeling_locality.data.labels import Trained
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions

TINY_RECIPE = """\
image_size: 16
patch_size: 4
hidden_size: 16
num_hidden_layers: 2
num_attention_heads: 2
intermediate_size: 32
per_device_train_batch_size: 4
learning_rate: 1e-2
num_train_epochs: 2
locality_images: 0
disable_tqdm: yes
"""
TINY_DINO = (
    *("--task", "dino", "--local_crop_size", 8, "--num_local_crops", 2),
    *("--num_prototypes", 32, "--head_hidden_size", 16, "--weight_decay", 0.04),
)


def noise(seed=0, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def write_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = noise() if image is None else Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(path, **options)
    return path


def write_images(root, *names):
    for seed, name in enumerate(names):
        write_image(root / name, noise(seed))
    return root


def class_folders(root, train=24, test=21):
    """Three classes that their brightest channel gives away."""
    for split, count in (("train", train), ("test", test)):
        for index in range(count):
            pixels = np.array(noise(index + 1000 * (split == "test"))) // 2
            pixels[..., index % 3] += 120
            write_image(root / split / ("red", "green", "blue")[index % 3] / f"{index}.png", pixels)
    return root


def mask_folders(root, train=8, val=5):
    """A dark left part (class 0), a bright right part (1), a red band (2) and some ignored rows, at several sizes."""
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            height, width = 18 + index % 3, 22 + index % 2
            mask = np.zeros((height, width), np.uint8)
            mask[:, 6 + index :], mask[-5:] = 1, 2
            photo = np.array([[20, 20, 20], [230, 230, 230], [230, 20, 20]], np.uint8)[mask]
            photo += np.uint8(2 * (split == "val"))  # a copy of a training photo would be left out of the score
            mask[: index % 4] = 255
            write_image(root / "images" / split / f"{index}.jpg", photo, quality=95)
            write_image(root / "masks" / split / f"{index}.png", mask)
    return root


def encoded(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def write_parquet(path, columns, names=None):
    """As the Hub stores it. Columns of PIL images become Image features, and `names` makes ClassLabel ones."""
    features, values = {}, {}
    for name, cells in columns.items():
        is_image = isinstance(cells[0], Image.Image)
        values[name] = [encoded(cell) for cell in cells] if is_image else cells
        if is_image:
            features[name] = {"_type": "Image"}
        elif name in (names or {}):
            features[name] = {"_type": "ClassLabel", "names": names[name]}
    image_type = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    arrays = {
        name: pyarrow.array(cells, image_type if isinstance(cells[0], dict) else None) for name, cells in values.items()
    }
    table = pyarrow.table(arrays, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)
    return path


def write_recipe(folder, extra=""):
    path = folder / "tiny.yaml"
    path.write_text(TINY_RECIPE + extra)
    return path


def read_json(path):
    return json.loads(path.read_text())


def load_masks(path, data=None, trained=None, **options):
    given = DataOptions(data=str(path), **data or {})
    known = trained and Trained(classes=trained.class_names, mask_format=trained.mask_format)
    return load_labelled(given, MaskOptions(**options), with_train=not trained, trained=known)


def masks_of(data, key="train"):
    return [row["mask"].tolist() for row in data.rows[key]]
