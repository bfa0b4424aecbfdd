"""CutMix views, and photos that the model labels itself."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers import TrainingArguments

import modeling_locality as ml
from modeling_locality.data.records import Record
from modeling_locality.data.rows import Decoder, ImageRows
from modeling_locality.tasks.segmentation.cutmix_views import CutMixViews, views_pay_off
from tests.support.files import mask_folders, noise, read_json, write_image, write_images
from tests.support.models import SEGMENTER, assert_same_weights, save, tiny
from tests.support.processes import at_step, send

pytestmark = pytest.mark.usefixtures("blank_plots", "empty_cache")


def grey(level):
    return torch.full((3, 24, 24), level, dtype=torch.uint8)


def levels_of(batch):
    return ((batch["pixel_values"][:, 0] * 0.229 + 0.485) * 255).round()


def pairs_of(batch):
    """Each grey level with the label that it has, apart from padding, which has the mean colour."""
    pairs = zip(levels_of(batch).flatten().tolist(), batch["labels"].flatten().tolist(), strict=True)
    return set(pairs) - {(124, -100)}


def make_cache(tmp_path, unlabeled=None):
    """Two labelled photos: a black one of class 0, and one of level 100 and class 1. Features are mean colours."""
    model = tiny(SEGMENTER, segmentation_head="guided")
    model.head_inputs = lambda pixels: [F.avg_pool2d(pixels, 4)]
    rows = [{"image": grey(100 * index), "mask": np.full((24, 24), index, np.uint8)} for index in (0, 1)]
    collator = ml.SegmentationCollator(3, crop_size=16, rescale_range=(1, 1), auto_augment=None)
    args = TrainingArguments(tmp_path, per_device_train_batch_size=200)
    return CutMixViews(model, args, rows, collator, 2**30, unlabeled)


def test_a_view_pastes_pixels_and_mask_alike_before_the_backbone(tmp_path):
    cache = make_cache(tmp_path)
    cache.grow(150, 200)
    batch = cache.head_batch(np.random.default_rng(0))
    assert pairs_of(batch) == {(0, 0), (100, 1)}
    has_both = (batch["labels"] == 0).any((1, 2)) & (batch["labels"] == 1).any((1, 2))
    assert 0.2 < has_both.float().mean() < 0.6

    [maps] = batch["feature_maps"]
    is_kept = maps.abs().amax((2, 3)) > 0
    assert is_kept.float().mean() == pytest.approx(0.7, abs=0.06)
    expected = F.avg_pool2d(batch["pixel_values"], 4)
    torch.testing.assert_close(0.7 * maps[is_kept], expected[is_kept], atol=0.02, rtol=0)


def test_unlabelled_photos_count_only_where_the_model_is_sure(tmp_path):
    sure = write_image(tmp_path / "sure.png", grey(200)[0].numpy())
    unsure = write_image(tmp_path / "unsure.png", grey(250)[0].numpy())
    records = [Record(path.name, str(path)) for path in (sure, unsure)]
    cache = make_cache(tmp_path, ImageRows(records, Decoder()))

    def forward(pixel_values, feature_maps):
        is_sure = levels_of({"pixel_values": pixel_values}).mean() == 200
        probabilities = torch.tensor([0.05, 0.05, 0.9] if is_sure else [0.15, 0.15, 0.7])
        return SimpleNamespace(logits=probabilities.log().view(1, 3, 1, 1).expand(1, 3, 24, 24))

    cache.model.forward = forward
    cache.grow(150, 200)
    for batch in (cache.head_batch(np.random.default_rng(0)), cache.backbone_batch(np.random.default_rng(0), 150, 200)):
        assert pairs_of(batch) == {(0, 0), (100, 1), (200, 2), (250, -100)}


def test_a_resumed_cache_computes_only_the_views_that_it_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_locality.tasks.segmentation.cutmix_views._KEPT_VIEWS", 5)
    whole, resumed = make_cache(tmp_path), make_cache(tmp_path)
    for step in range(60):
        whole.grow(step, 60)
    numbers = []
    mix = resumed._mix
    resumed._mix = lambda number: numbers.append(number) or mix(number)
    resumed.grow(59, 60)
    assert len(numbers) == 5
    torch.testing.assert_close(*(cache.head_batch(np.random.default_rng(0)) for cache in (whole, resumed)))


@pytest.fixture
def command(tmp_path):
    inputs = ("--model", save(tiny(), tmp_path / "source"), "--data", mask_folders(tmp_path / "data", train=3))
    small = ("--crop_size", 16, "--input_size", "none", "--locality_images", 0, "--bf16", "no", "--warmup_steps", 2)
    return ("train", "segmentation/fast", *inputs, *small, "--output_dir")


def test_the_number_of_masks_decides_whether_there_are_views(cli, command, tmp_path, monkeypatch):
    assert "CutMix views of the 3 labelled photos" in cli(*command, tmp_path / "few", "--max_steps", 1)
    monkeypatch.setattr("modeling_locality.tasks.segmentation.cutmix_views._FEW_MASKS", 2)
    assert "CutMix" not in cli(*command, tmp_path / "many", "--max_steps", 1)


@pytest.mark.parametrize(
    ("masks", "minutes", "has_unlabeled", "expected"),
    [
        (5, 0.5, False, True),
        (20, 2, False, False),
        (20, 2, True, False),
        (20, 5, False, True),
        (60, 30, False, False),
        (60, 30, True, True),
        (50, None, False, True),
    ],
)
def test_the_budget_decides_too(masks, minutes, has_unlabeled, expected):
    assert views_pay_off(masks, minutes, has_unlabeled) == expected


def test_unlabelled_photos_that_the_budget_leaves_out_are_reported(cli, command, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_locality.tasks.segmentation.cutmix_views._MASKS_PER_MINUTE", 2)
    flags = ("--max_steps", 1, "--max_minutes", 1, "--unlabeled_data", write_images(tmp_path / "photos", "a.png"))
    printed = cli(*command, tmp_path / "run", *flags)
    assert "unlabelled photos are left out" in printed and "CutMix views of" not in printed


def test_unlabelled_photos_train_in_both_stages_and_a_cut_run_resumes(cli, command, tmp_path, monkeypatch):
    photos = write_images(tmp_path / "photos", "a.png", "b.png")
    write_image(photos / "large.png", noise(size=(300, 200)))
    flags = ("--max_steps", 50, "--head_first_steps", 45, "--unlabeled_data", photos)
    at_step(monkeypatch, 30, send(signal.SIGTERM))
    assert "and of up to 3 unlabelled ones" in cli(*command, tmp_path / "run", *flags, status=143)
    assert "The backbone now trains too" in cli(*command, tmp_path / "run", *flags)
    assert read_json(tmp_path / "run/all_results.json")["eval_mean_iou"] > 0.7


@pytest.mark.parametrize("flags", [("--head_first_steps", 0), ("--cutmix_views", "false")])
def test_unlabelled_photos_are_refused_where_they_would_go_unused(cli, command, tmp_path, flags):
    printed = cli(*command, tmp_path / "run", "--unlabeled_data", tmp_path, *flags, status=2)
    assert "`unlabeled_data`" in printed
    assert "segmentation/fast" in printed


def test_a_second_round_reads_the_photos_features_from_the_disk(cli, command, tmp_path, backbone_passes):
    counts = []
    for name in ("first", "second"):
        backbone_passes.clear()
        cli(*command, tmp_path / name, "--max_steps", 25, "--cutmix_views", "false")
        counts.append(len(backbone_passes))
    assert counts[0] - counts[1] == 2 * 3 + 5  # two views of each training photo, and the evaluation photos
    assert_same_weights(tmp_path / "first", tmp_path / "second")
