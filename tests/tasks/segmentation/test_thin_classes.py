"""The scale, the loss and the calibration for thin classes, and clicks in large masks."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import modeling_locality as ml
from modeling_locality.tasks.segmentation.calibration import best_shifts
from modeling_locality.tasks.segmentation.loss import balanced_loss
from modeling_locality.tasks.segmentation.scale import PhotoScale, class_width
from tests.support.files import noise, read_json, write_image
from tests.support.models import SEGMENTER, assert_same_weights, save, tiny

pytestmark = pytest.mark.usefixtures("blank_plots", "empty_cache")


def stripes(side, *widths):
    mask = np.zeros((side, side), np.int16)
    for class_id, width in enumerate(widths, 1):
        mask[class_id * side // 5 :][:width] = class_id
    return mask


def test_the_width_is_that_of_the_median_class():
    assert class_width([{"mask": stripes(100, 3)}], 2) == pytest.approx(3 / 100)
    assert class_width([{"mask": stripes(100, 2, 15, 10)}], 5) == pytest.approx(10 / 100)
    scene = stripes(100, 2, 2)
    scene[55:] = 3
    assert class_width([{"mask": scene}], 4) == math.inf
    clicks = np.where(stripes(100, 3, 3) > 0, stripes(100, 3, 3), -100)
    assert class_width([{"mask": clicks}], 3) == math.inf


@pytest.mark.parametrize(
    ("side", "width", "expected"), [(400, 5.1, None), (400, 4, 500), (400, 2, 632), (2000, 20, 500), (2000, 40, 447)]
)
def test_thin_classes_are_enlarged_to_five_pixels_within_a_limit(side, width, expected):
    assert PhotoScale(input_size="auto").for_photos(Counter({(side, side): 5}), width / side) == expected


def test_a_class_that_shrinking_all_but_erases_is_reported(caplog):
    PhotoScale(input_size="auto").for_photos(Counter({(4000, 4000): 5}), 6 / 4000)
    assert "only 0.9 pixels wide" in caplog.text


def test_the_best_shift_separates_a_class_whose_logits_are_too_low():
    truth = torch.tensor([0, 0, 0, 0, 1, 1, 2])
    logits = torch.zeros(4, 7)
    logits[1] = torch.tensor([-9, -9, -3, -2, -1.1, 1, -9])
    logits[2] = torch.tensor([-9, -9, -9, -9, -9, -9, 5])
    logits[3] = -1
    assert best_shifts(logits, truth).tolist() == [0, 1.25, 0, 0]


def test_the_calibration_is_in_the_saved_weights_and_in_the_score(tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_locality.tasks.segmentation.scale.THIN_WIDTH", 1000)
    monkeypatch.setattr("modeling_locality.tasks.segmentation.calibration.best_shifts", lambda *_: torch.arange(3.0))
    for index, (split, widths) in enumerate([("train", [2]), ("train", [2]), ("train", [2, 2]), ("val", [2, 2])]):
        write_image(tmp_path / f"data/images/{split}/{index}.png", noise(index))
        write_image(tmp_path / f"data/masks/{split}/{index}.png", stripes(16, *widths).astype(np.uint8))
    keys = {"model": save(tiny(), tmp_path / "source"), "data": tmp_path / "data", "bf16": False}
    keys |= {"crop_size": 16, "input_size": None, "locality_images": 0, "max_steps": 2}
    plain = ml.train("segmentation/fast", output_dir=tmp_path / "plain", calibrate=False, **keys)
    unhelped = ml.train("segmentation/fast", output_dir=tmp_path / "unhelped", **keys)
    assert_same_weights(plain.folder, unhelped.folder)  # these shifts raise no IoU, so they are dropped
    monkeypatch.setattr("modeling_locality.tasks.segmentation.calibration._mean_iou", lambda logits, _: logits.sum())
    run = ml.train("segmentation/fast", output_dir=tmp_path / "run", **keys)
    before, after = (load_file(each.folder / "model.safetensors") for each in (plain, run))
    shifts = torch.tensor([0, 1, 0])  # only one photo shows the last class
    name = "segmentation_head.predictor.bias"
    torch.testing.assert_close(after, before | {name: before[name] + shifts})
    scores = ml.evaluate(run.folder, keys["data"])
    assert run.results["eval_loss"] == pytest.approx(scores["loss"], rel=1e-4)


def test_a_run_on_thin_classes_sees_larger_photos(tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_locality.tasks.segmentation.scale.MIN_AREA", 1)
    write_image(tmp_path / "data/images/a.png", noise(size=(20, 20)))
    write_image(tmp_path / "data/masks/a.png", stripes(20, 2).astype(np.uint8))
    keys = {"model": save(tiny(), tmp_path / "source"), "data": tmp_path / "data", "holdout_fraction": 0}
    run = ml.train(
        "segmentation/fast", output_dir=tmp_path / "run", locality_images=0, max_steps=1, crop_size=16, **keys
    )
    assert read_json(run.folder / "preprocessor_config.json")["size"] == {"shortest_edge": 50}
    filters = load_file(run.folder / "model.safetensors")["segmentation_head.detail.0.weight"]
    assert filters.mean((2, 3)).abs().max() < 0.01 < 0.5 < filters.std()  # they answer to edges, not to brightness


def test_a_trained_head_keeps_its_filters():
    head = tiny(SEGMENTER, segmentation_head="guided").segmentation_head
    torch.nn.init.ones_(head.detail[0].bias)
    before = head.detail[0].weight.clone()
    head.start_from_edges()
    assert torch.equal(head.detail[0].weight, before)


def test_clicks_survive_shrinking_crops_and_the_loss():
    mask = np.full((1500, 2000), 255, np.uint8)
    for class_id, (y, x) in enumerate([(101, 103), (707, 1301), (1404, 502)]):
        mask[y : y + 3, x : x + 3] = class_id
    processor = ml.LocalityImageProcessor(size={"shortest_edge": 150})
    options = {"crop_size": 16, "rare_crop_prob": 1, "rescale_range": (1, 1), "auto_augment": None}
    collator = ml.SegmentationCollator(3, image_processor=processor, **options)
    _, small = collator.rescaled(torch.zeros(3, 1500, 2000, dtype=torch.uint8), collator._mask({"mask": mask}), 1)
    assert small.unique().tolist() == [-100, 0, 1, 2]
    rng = np.random.default_rng(0)
    corners = [collator.draw_corner(small, (16, 16), rng) for _ in range(60)]
    assert {int(small[y : y + 16, x : x + 16].max()) for y, x in corners} >= {0, 1, 2}
    logits = torch.zeros(1, 3, 37, 50, requires_grad=True)
    balanced_loss(logits, small[None].long(), torch.ones(3), 0).backward()
    assert (logits.grad.amin((0, 2, 3)) < 0).all()  # each class is pulled up somewhere
