"""Measures what a readout or test-time registers give a pretrained model, by Hummingbird on a test split.

    python -m benchmarks.convert google/vit-base-patch16-224 camvid/ --ignore_index 11
    python -m benchmarks.convert google/vit-base-patch16-224 camvid/ --ignore_index 11 --registers vit-clean

The scores go into `results/readout` or `results/registers`, and the tables for docs/convert.md are printed. All the
readouts of a model are scored from one forward pass.
"""

import argparse
from pathlib import Path

import modeling_locality as ml
from modeling_locality.analysis.features.frames import WholePhotos
from modeling_locality.analysis.features.patches import PatchHook, apply_readout
from modeling_locality.analysis.protocols.hummingbird import Hummingbird
from modeling_locality.analysis.protocols.options import EvaluationOptions
from modeling_locality.analysis.protocols.scored import compared
from modeling_locality.backbones.backbone import Readout
from modeling_locality.backbones.hooks import HookedModel
from modeling_locality.backbones.loading import open_backbone
from modeling_locality.core.storage import read_record, write_record
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.reports.formatting import markdown_table
from modeling_locality.reports.scores import with_interval

INPUT_SIZE = 224
MEMORY_IMAGES = 64
MAX_TEST_IMAGES = 100  # This limit applies to the readouts only.
RESULTS = Path(__file__).parents[1] / "results"
COLUMNS = {
    "readout": ["last block", "chosen readout", "its blocks alone", "its smoothing alone", "no final norm"],
    "registers": ["source", "with registers"],
}


def score_readouts(source: str, location: str, ignore_index: int | None) -> list[dict]:
    model = ml.convert(source, readout="auto", data=location, ignore_index=ignore_index, input_size=INPUT_SIZE)
    pretrained, backbone = open_backbone(model)
    last = (len(backbone.blocks),)
    readouts = {"last block": Readout(last), "no final norm": None}
    if backbone.readout:
        readouts["chosen readout"] = backbone.readout
        readouts["its blocks alone"] = Readout(backbone.readout.blocks)
        readouts["its smoothing alone"] = Readout(last, backbone.readout.smoothing)
    options = DataOptions(
        data=location, eval_split="test", max_train_samples=MEMORY_IMAGES, max_eval_samples=MAX_TEST_IMAGES
    )
    data = load_labelled(options, MaskOptions(ignore_index=ignore_index))
    photos = WholePhotos(pretrained, backbone, INPUT_SIZE)
    hook = PatchHook(backbone, last)
    hooked = HookedModel(backbone, [hook])
    memories = {
        readout: Hummingbird(data, EvaluationOptions.memory_size, MEMORY_IMAGES) for readout in readouts.values()
    }
    for split, step in (("train", Hummingbird.store), ("eval", Hummingbird.score)):
        for row in data.rows[split]:
            hooked(photos(row["image"]))
            for readout, memory in memories.items():
                features = apply_readout(hook.normalized, readout) if readout else hook.last
                step(memory, features[0], row["mask"])
    return compared(
        [memories[readout].result({"model": name, "readout": readout}) for name, readout in readouts.items()]
    )


def score_registers(source: str, converted: str, location: str, ignore_index: int | None) -> list[dict]:
    flags: dict = {"eval_split": "test", "max_train_samples": MEMORY_IMAGES, "input_size": INPUT_SIZE}
    scores = ml.evaluate([source, converted], location, protocol="hummingbird", ignore_index=ignore_index, **flags)
    return [record | {"model": name} for record, name in zip(scores["models"], COLUMNS["registers"], strict=True)]


def _cell(record: dict | None) -> str:
    if record is None:
        return "None chosen"
    if record["outcome"] is None:
        return with_interval(record["mean_iou"], record["mean_iou_interval"])
    text = with_interval(record["difference"]["mean_iou"], record["difference_interval"]["mean_iou"], "+")
    if record["model"] == "chosen readout":
        blocks, smoothing = record["readout"]
        span = f"{blocks[0]}-{blocks[-1]}" if len(blocks) > 1 else blocks[0]
        text += f" with {span}; {smoothing:g}"
    return text


def table(kind: str) -> str:
    """Return the stored results of one kind as a Markdown table."""
    rows = [["Model", "Data", *(name.capitalize() for name in COLUMNS[kind])]]
    for path in sorted((RESULTS / kind).glob("*/*.json")):
        records = {record["model"]: record for record in read_record(path)["models"]}
        rows.append([path.parent.name, path.stem, *(_cell(records.get(name)) for name in COLUMNS[kind])])
    return markdown_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--registers", help="Score this result of `convert --test_time_registers`, and no readout.")
    parser.add_argument("--ignore_index", type=int)
    args = parser.parse_args()
    if args.registers:
        kind = "registers"
        records = score_registers(args.model, args.registers, args.data, args.ignore_index)
    else:
        kind = "readout"
        records = score_readouts(args.model, args.data, args.ignore_index)
    write_record(RESULTS / kind / Path(args.model).name / f"{Path(args.data).name}.json", {"models": records})
    print(table(kind))


if __name__ == "__main__":
    main()
