"""What test-time registers and the readout give a pretrained model, by Hummingbird at 224 px on a test split.

    python -m benchmarks.cures google/vit-base-patch16-224 camvid/ --registers vit-clean --ignore_index 11

It writes what `locality evaluate` would for the four models, into `results/cures`. It takes half of that command's
time, as one forward pass serves a model with and without its readout.
"""

import argparse
from pathlib import Path

from transformers import PreTrainedModel

import modeling_locality as ml
from modeling_locality.backbones.loading import open_backbone
from modeling_locality.core.storage import write_record
from modeling_locality.data.loading import Data, load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.features.observer import Observer
from modeling_locality.features.readout import BlockPatches
from modeling_locality.features.whole_photos import WholePhotos
from modeling_locality.protocols.comparison import compared
from modeling_locality.protocols.hummingbird import Hummingbird
from modeling_locality.protocols.options import EvaluationOptions
from modeling_locality.protocols.scored import Scored

INPUT_SIZE, MEMORY_IMAGES = 224, 64
RESULTS = Path(__file__).parents[1] / "results/cures"


def without_and_with_readout(model: PreTrainedModel, data: Data, names: tuple[str, str]) -> list[Scored]:
    pretrained, backbone = open_backbone(model)
    photos, blocks = WholePhotos(pretrained, backbone, INPUT_SIZE), BlockPatches(backbone)
    observer = Observer(backbone, [blocks])
    plain, read = (Hummingbird(data, EvaluationOptions.memory_size, MEMORY_IMAGES) for _ in names)
    for split, step in (("train", Hummingbird.remember), ("eval", Hummingbird.score)):
        for row in data.rows[split]:
            observer(photos(row["image"]))
            step(plain, blocks.last[0], row["mask"])
            step(read, blocks.read_or_last()[0], row["mask"])
    readout = {name: getattr(model.config, name) for name in ("readout_blocks", "readout_smoothing")}
    return [plain.result({"model": names[0]}), read.result({"model": names[1], **readout})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--registers", help="The model after `convert --test_time_registers`, if it has outliers.")
    parser.add_argument("--ignore_index", type=int)
    args = parser.parse_args()
    options = DataOptions(data=args.data, eval_split="test", max_train_samples=MEMORY_IMAGES)
    data, scores = load_labelled(options, MaskOptions(ignore_index=args.ignore_index)), []
    for source, names in ((args.model, ("as it comes", "readout")), (args.registers, ("registers", "both"))):
        if source:
            flags = {"data": args.data, "ignore_index": args.ignore_index, "input_size": INPUT_SIZE}
            scores += without_and_with_readout(ml.convert(source, readout="auto", **flags), data, names)
    write_record(RESULTS / Path(args.model).name / f"{Path(args.data).name}.json", {"models": compared(scores)})


if __name__ == "__main__":
    main()
