"""Draws the picture of `classify.md`: `python -m docs.classify_picture`. The parts in it are synthetic."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy.ndimage import gaussian_filter

import modeling_locality as ml
from modeling_locality.reports.overlays import heatmap_overlay

CLASSES = ("sound", "pit", "scratch", "stain")
SIDE = 224


def draw_part(name: str, rng: np.random.Generator) -> np.ndarray:
    """Return a plate of brushed metal with two holes, and with the defect `name` somewhere on it."""
    plate = rng.uniform(130, 180) + 40 * gaussian_filter(rng.normal(size=(SIDE, SIDE)), (0.4, 6))
    plate += np.linspace(-1, 1, SIDE) * rng.uniform(-20, 20)
    shade = Image.new("L", (SIDE, SIDE))
    pen = ImageDraw.Draw(shade)
    x, y = rng.uniform(40, SIDE - 40, 2)
    if name == "scratch":
        angle = rng.uniform(0, np.pi)
        pen.line((x, y, x + 45 * np.cos(angle), y + 45 * np.sin(angle)), 90, 2)
    elif name == "pit":
        pen.circle((x, y), rng.uniform(2.5, 4), 130)
    elif name == "stain":
        pen.circle((x, y), rng.uniform(12, 20), 55)
    shade = shade.filter(ImageFilter.GaussianBlur(4 if name == "stain" else 0.7))
    for centre in (22, SIDE - 22):
        ImageDraw.Draw(shade).circle(tuple(centre + rng.uniform(-5, 5, 2)), 10, 200)
    return np.dstack([plate * (1 - np.asarray(shade) / 255)] * 3).clip(0, 255).astype(np.uint8)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for name in CLASSES:
            Path(scratch, "data", name).mkdir(parents=True)
            for index in range(8):
                Image.fromarray(draw_part(name, rng)).save(Path(scratch, "data", name, f"{index}.png"))
        places = {"data": Path(scratch, "data"), "output_dir": Path(scratch, "run")}
        run = ml.train("classification/fast", model="facebook/dinov2-small", holdout_fraction=0, **places)
        photos = [draw_part(name, rng) for name in CLASSES]
        columns = []
        for photo, prediction in zip(photos, ml.predict(run.folder, photos), strict=True):
            overlay = heatmap_overlay(photo, prediction.heatmap())
            ImageDraw.Draw(overlay).text((50, 4), f"{prediction.labels[0]}, {prediction.scores[0]:.0%}", font_size=14)
            column = np.vstack([photo, np.asarray(overlay)])
            columns.append(np.pad(column, ((0, 0), (2, 2), (0, 0)), constant_values=255))
    Image.fromarray(np.hstack(columns)).save(Path(__file__).parent / "images/heatmaps.png", optimize=True)
