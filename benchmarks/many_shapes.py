"""`locality check` on COCO files of 10,000 and 100,000 polygons: its time without start-up, and its peak memory."""

import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from modeling_locality.commands.cli import main as locality

from .measure import print_hardware

SHAPES_PER_PHOTO, POINTS, SIDE = 20, 24, 384


def write_coco(root: Path, num_shapes: int) -> None:
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    images = [
        {"id": index, "file_name": f"{index}.jpg", "width": SIDE, "height": SIDE}
        for index in range(num_shapes // SHAPES_PER_PHOTO)
    ]
    for image in images:
        photo = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((SIDE, SIDE))
        photo.save(root / str(image["file_name"]))
    outlines = (rng.uniform(0, SIDE, 2) + circle * rng.uniform(5, 60, (POINTS, 1)) for _ in range(num_shapes))
    annotations = [
        {
            "image_id": index // SHAPES_PER_PHOTO,
            "category_id": index % 10,
            "segmentation": [points.round(1).ravel().tolist()],
        }
        for index, points in enumerate(outlines)
    ]
    categories = [{"id": index, "name": f"thing {index}"} for index in range(10)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "instances.json").write_text(json.dumps(content))


def check_seconds(num_shapes: int) -> float:
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as output:
        write_coco(Path(data), num_shapes)
        start = time.perf_counter()
        if locality(["check", data, "--output_dir", output]):
            raise SystemExit("The check failed.")
        return time.perf_counter() - start


def main() -> None:
    _, few, many = (check_seconds(count) for count in (1000, 10_000, 100_000))
    print_hardware()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"100,000 shapes / 10,000 = {many / few:.1f}x ({many:.0f} s); the process peaked at {peak:.2f} GB")


if __name__ == "__main__":
    main()
