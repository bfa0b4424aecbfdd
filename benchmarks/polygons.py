"""How well masks agree with their polygons, as LabelMe, pycocotools and we read them. It needs the labelme package."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from labelme import LabelFile
from labelme.utils import shapes_to_label
from PIL import Image
from pycocotools.coco import COCO

from modeling_locality.core.output_folder import OutputFolder
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.tasks import polygons
from modeling_locality.tasks.prediction_folder import Photo, PredictionFolder
from modeling_locality.tasks.segmentation.predictions import MaskPrediction, MaskWriter
from modeling_locality.tasks.task import PredictionOptions


def round_trip(mask: np.ndarray, names: list[str], folder: Path) -> tuple[dict[str, np.ndarray], int]:
    """Return the mask as each reader draws it, and the number of vertices in LabelMe's file."""
    prediction = MaskPrediction("a", mask, names, np.zeros((*mask.shape, 3), np.uint8), np.ones(mask.shape))
    drawn = {}
    for format in ("labelme", "coco"):
        writer = MaskWriter(names, PredictionOptions(format=format))
        PredictionFolder(OutputFolder(folder / format), writer, {}).add([(Photo("a", 0), prediction)])
        data = load_labelled(DataOptions(data=str(folder / format), holdout_fraction=0), MaskOptions())
        drawn[f"ours, {format}"] = next(iter(data.rows["train"]))["mask"].numpy()

    shapes = LabelFile(str(folder / "labelme/labelme/a.json")).shapes
    assert all(shape["shape_type"] == "polygon" for shape in shapes)
    drawn["labelme"], _ = shapes_to_label(mask.shape, shapes, {name: index for index, name in enumerate(names)})
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(folder / "coco/annotations.json")
    drawn["pycocotools"] = np.zeros(mask.shape, int)
    for annotation in coco.anns.values():  # a sum, so that overlaps count as errors
        drawn["pycocotools"] += coco.annToMask(annotation) * (annotation["category_id"] - 1)
    return drawn, sum(len(shape["points"]) for shape in shapes)


def resized(mask: np.ndarray, width: int) -> np.ndarray:
    """Return a mask with smooth borders, as a model draws them from logits at a quarter of the mask's size."""
    size = (width, width * mask.shape[0] // mask.shape[1])
    result = np.zeros(size[::-1], np.uint8)
    best = np.zeros(size[::-1], np.float32)
    for class_id in np.unique(mask):
        score = np.asarray(
            Image.fromarray(np.float32(mask == class_id)).reduce(4).resize(size, Image.Resampling.BILINEAR)
        )
        result[score > best] = class_id
        best = np.maximum(best, score)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--eval_split", default="test")
    parser.add_argument("--max_eval_samples", type=int)
    parser.add_argument("--widths", type=int, nargs="+", default=[480, 2000], help="The sizes to resize masks to.")
    args = parser.parse_args()
    options = DataOptions(data=args.data, eval_split=args.eval_split, max_eval_samples=args.max_eval_samples)
    data = load_labelled(options, MaskOptions(), with_train=False)
    for width in args.widths:
        agreements = []
        vertices = []
        for row in data.rows["eval"]:
            mask = resized(row["mask"].numpy(), width)
            with tempfile.TemporaryDirectory() as folder:
                drawn, count = round_trip(mask, data.class_names, Path(folder))
            agreements.append([(each == mask).mean() for each in drawn.values()])
            with patch.object(polygons, "_TOLERANCE", 0):
                exact = polygons.labelme_shapes(mask, data.class_names, "a")
            vertices.append([count, sum(len(shape["points"]) for shape in exact)])
        written, if_exact = np.mean(vertices, axis=0)
        print(f"{width} px: {written:.0f} vertices per mask, and {if_exact:.0f} if exact")
        for reader, shares in zip(drawn, np.transpose(agreements), strict=True):
            print(f"  {reader}: mean {shares.mean():.2%}, worst {shares.min():.2%}, of {len(shares)} masks")


if __name__ == "__main__":
    main()
