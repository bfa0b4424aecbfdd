"""What int8 does to an encoder: its size, its time, its patch tokens, and the mIoU of a probe on them.

    python -m benchmarks.int8 camvid/ facebook/dinov2-small --ignore_index 11

The probe is fitted on the float tokens of training photos, and scores each graph on the evaluation split. `all layers`
is int8 with no layer left in float. A result is one line of JSON.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

import modeling_locality as ml
from benchmarks.measure import interleave, print_hardware
from benchmarks.race import load
from modeling_locality.analysis.protocols.collage import PatchProbe
from modeling_locality.backbones import quantization
from modeling_locality.backbones.conversion import faithful_copy, sample_pixels
from modeling_locality.backbones.exported import ExportedModel
from modeling_locality.backbones.loading import load_pretrained
from modeling_locality.data.loading import Data

SIZE = {"height": 252, "width": 336}


def patch_tokens(model: ExportedModel, image: Tensor) -> Tensor:
    pixel_values = model.image_processor(image, size=SIZE, do_center_crop=False, return_tensors="pt").pixel_values
    grid = [side // model.stride for side in SIZE.values()]
    return model(pixel_values).logits[0, model.config.num_prefix_tokens :].unflatten(0, grid)


def measure(source: str, data: Data, scratch: Path) -> None:
    ml.export(source, scratch / "float")
    pretrained = load_pretrained(source)
    model = faithful_copy(pretrained)[1]
    samples = sample_pixels(pretrained.processor, model.config)
    errors = quantization.rounding_errors(model, samples)
    float_layers = {}
    for kind, limit in (("int8", quantization.MAX_ERROR), ("all layers", torch.inf)):
        shutil.copytree(scratch / "float", scratch / kind, ignore=shutil.ignore_patterns("*.onnx*"))
        with patch.multiple(quantization, MAX_ERROR=limit, rounding_errors=lambda *_: errors):
            float_layers[kind] = quantization.write_int8(model, samples, scratch / "float", scratch / kind)
        if not float_layers[kind]:
            break

    graphs = {kind: ExportedModel(scratch / kind) for kind in ("float", *float_layers)}
    probes = {kind: PatchProbe(len(data.class_names)) for kind in graphs}
    for row in data.rows["train"]:
        tokens = patch_tokens(graphs["float"], row["image"])
        for probe in probes.values():
            probe.add(tokens, row["mask"])
    for probe in probes.values():
        probe.fit()
    cosines: dict[str, list[float]] = {kind: [] for kind in graphs}
    for row in data.rows["eval"]:
        outputs = {kind: patch_tokens(graph, row["image"]) for kind, graph in graphs.items()}
        for kind, tokens in outputs.items():
            probes[kind].score(tokens, row["mask"])
            cosines[kind].append(float(torch.cosine_similarity(tokens, outputs["float"], dim=-1).mean()))

    times = interleave({kind: partial(patch_tokens, graph, row["image"]) for kind, graph in graphs.items()}, 5)
    for kind in graphs:
        result = {
            "model": Path(source).name,
            "graph": kind,
            "float_layers": float_layers.get(kind),
            "megabytes": (scratch / kind / "model.onnx").stat().st_size / 1e6,
            "milliseconds": 1000 * statistics.median(times[kind]),
            "cosine": statistics.mean(cosines[kind]),
            "mean_iou": probes[kind].matrix.compute()["mean_iou"],
        }
        print(json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--ignore_index", type=int)
    parser.add_argument("--photos", type=int, default=16, help="To fit the probe on, and as many to score.")
    args = parser.parse_args()
    print_hardware()
    sizes = {"max_train_samples": args.photos, "max_eval_samples": args.photos}
    data = load({"data": args.data, "ignore_index": args.ignore_index} | sizes)
    for source in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(source, data, Path(scratch))


if __name__ == "__main__":
    main()
