"""Peak memory of `suggest`, and of training with `unlabeled_data`, on 200 and on 2,000 photos of 480x360."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import modeling_locality as ml
from benchmarks.measure import peak_bytes, print_hardware
from benchmarks.race import empty_disk_cache


def write_photos(folder: Path, count: int, seed: int = 0) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng([seed, count])
    for index in range(count):
        pixels = rng.integers(256, size=(9, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((480, 360)).save(folder / f"{index}.jpg")


def main(root: Path) -> None:
    print_hardware()
    # The model is as wide as DINOv2-small, and has one block so that the benchmark is quick.
    config = ml.LocalityViTConfig(
        hidden_size=384, num_hidden_layers=1, num_attention_heads=6, intermediate_size=384, patch_size=14
    )
    model = root / "model"
    ml.LocalityViTModel(config).save_pretrained(model)
    ml.LocalityImageProcessor().save_pretrained(model)
    write_photos(root / "data/images", 5, seed=1)
    (root / "data/masks").mkdir()
    for index in range(5):
        Image.fromarray(np.tri(360, 480, dtype=np.uint8)).save(root / f"data/masks/{index}.png")

    train = partial(ml.train, "segmentation/fast", model=model, data=root / "data", holdout_fraction=0, max_steps=60)
    for count in (20, 200, 2000):  # the first round loads the libraries
        photos = root / f"photos-{count}"
        write_photos(photos, count)
        suggesting = peak_bytes(partial(ml.suggest, model, photos))
        training = peak_bytes(partial(train, unlabeled_data=photos, output_dir=root / f"run-{count}"))
        print(f"{count} photos: suggest adds {suggesting / 1e6:.0f} MB, and train {training / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, empty_disk_cache():
        main(Path(scratch))
