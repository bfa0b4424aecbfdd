"""The head's own stage, the balanced loss, rare crops and the working size."""

import signal
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import TrainingArguments

import modeling_locality as ml
from modeling_locality.tasks.segmentation.loss import balanced_loss, class_weights
from modeling_locality.tasks.segmentation.scale import PhotoScale
from modeling_locality.tasks.segmentation.views import PhotoViews
from tests.support.files import load_masks, mask_folders, noise, read_json
from tests.support.models import SEGMENTER, assert_same_weights, save, tiny
from tests.support.processes import ROOT, at_step, launch_two, send

pytestmark = pytest.mark.usefixtures("blank_plots", "empty_cache")


@pytest.fixture
def command(tmp_path):
    inputs = ("--model", save(tiny(), tmp_path / "source"), "--data", mask_folders(tmp_path / "data", train=14))
    small = ("--crop_size", 16, "--input_size", "none", "--locality_images", 0, "--bf16", "no", "--warmup_steps", 2)
    return ("segmentation/fast", *inputs, *small, "--progress_samples", 2, "--output_dir")


def changed(before, after):
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    return {name for name in old if name.startswith("vit.") and not torch.equal(old[name], new[name])}


def test_the_head_learns_alone_and_then_the_last_blocks_join(cli, command, tmp_path):
    cli("train", *command, tmp_path / "head", "--max_steps", 60, "--head_first_steps", 60)
    results = read_json(tmp_path / "head/all_results.json")
    assert not changed(tmp_path / "source", tmp_path / "head")
    assert results["eval_mean_iou"] > 0.8
    assert results["eval_samples"] == 5
    cli("train", *command, tmp_path / "both", "--max_steps", 5, "--head_first_steps", 3, "--trainable_blocks", 1)
    trained = {name.split(".")[2] for name in changed(tmp_path / "source", tmp_path / "both")}
    assert trained == {"1", "weight", "bias"}  # the last block, and the final LayerNorm


@pytest.mark.parametrize(
    ("step", "flags"),
    [
        (3, ()),
        (5, ()),
        (6, ("--head_first_steps", 8)),
        (3, ("--dataloader_num_workers", 1, "--cutmix_views", "false")),
        (6, ("--cutmix_views", "false")),
        (6, ("--trainable", "lora", "--lora_rank", 2)),
    ],
)
def test_a_run_cut_in_either_stage_ends_the_same(cli, command, tmp_path, monkeypatch, step, flags):
    flags = ("--max_steps", 11, "--head_first_steps", 5, *flags)
    cli("train", *command, tmp_path / "whole", *flags)
    at_step(monkeypatch, step, send(signal.SIGTERM))
    cli("train", *command, tmp_path / "cut", *flags, status=143)
    cli("train", *command, tmp_path / "cut", *flags)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_two_processes_go_through_both_stages_within_a_time(command, tmp_path):
    launch_two(ROOT / "train.py", *command, tmp_path / "run", "--head_first_steps", 3, "--max_minutes", 0.15)
    results = read_json(tmp_path / "run/all_results.json")
    assert changed(tmp_path / "source", tmp_path / "run")
    assert results["eval_samples"] == 5
    assert (tmp_path / "run/report/report.html").read_text().count("of its pixels are right") == 5


@pytest.mark.parametrize("is_swin", [False, True])
def test_a_crop_of_the_kept_features_lies_on_its_pixels_and_its_mask(tmp_path, is_swin):
    model = tiny(SEGMENTER, segmentation_head="guided")
    if is_swin:
        sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
        model = ml.LocalitySwinForSemanticSegmentation(ml.LocalitySwinConfig(**sizes, segmentation_head="guided"))
    cells = (2, 4) if is_swin else (4, 4)
    model.head_inputs = lambda pixels: [F.avg_pool2d(pixels, cell) for cell in cells]
    rows = [{"image": noise(seed, (30, 41)), "mask": np.array(noise(seed, (30, 41)))[..., 0] // 128} for seed in (0, 1)]
    collator = ml.SegmentationCollator(2, crop_size=12, rare_crop_prob=0.5)
    cache = PhotoViews(model, TrainingArguments(tmp_path, per_device_train_batch_size=8), rows, collator, 2**30)
    cache.grow(0, 1)
    batch = cache.head_batch(np.random.default_rng(0))
    for maps, cell in zip(batch["feature_maps"], cells, strict=True):
        torch.testing.assert_close(maps, F.avg_pool2d(batch["pixel_values"], cell), atol=0.02, rtol=0)
    is_red = batch["pixel_values"][:, 0] > (127.5 / 255 - 0.485) / 0.229
    assert (is_red == batch["labels"])[batch["labels"] >= 0].float().mean() > 0.8  # rescaling blurs some


def test_features_beyond_the_memory_go_to_the_disk(tmp_path):
    rows = [{"image": noise(seed), "mask": np.zeros((16, 16), np.uint8)} for seed in range(50)]
    model = tiny(SEGMENTER)
    model.head_inputs = Mock(wraps=model.head_inputs)
    view_bytes = 16 * 16 * (3 + 2) + 4 * 4 * 16 * 2
    collator = ml.SegmentationCollator(3, crop_size=16)
    folder = tmp_path / "run"
    folder.mkdir()
    views = PhotoViews(model, TrainingArguments(folder), rows, collator, 5 * view_bytes)
    views.grow(1000, 1000)
    assert model.head_inputs.call_count == 50  # and no second views
    assert len(views._views._in_memory) == 5
    assert len({views.draw_crop(index, np.random.default_rng(0)).image.sum().item() for index in range(50)}) == 50
    assert list(folder.iterdir()) == []  # the file has no name, so a killed run leaves nothing


def test_a_small_cache_trains_the_same_head_on_every_photo(cli, command, tmp_path):
    flags = ("--max_steps", 25, "--head_first_steps", 25)
    cli("train", *command, tmp_path / "large", *flags)
    cli("train", *command, tmp_path / "small", *flags, "--feature_cache_gb", 1e-5)
    assert_same_weights(tmp_path / "large", tmp_path / "small")
    assert read_json(tmp_path / "small/all_results.json")["train_samples"] == 14


def test_a_run_too_short_for_every_photo_records_how_many_it_used(cli, command, tmp_path, monkeypatch):
    drawn = set()
    original = PhotoViews.rescale
    monkeypatch.setattr(PhotoViews, "rescale", lambda self, row, *a: drawn.add(row["name"]) or original(self, row, *a))
    printed = cli("train", *command, tmp_path / "run", "--max_steps", 7, "--cutmix_views", "false")
    assert read_json(tmp_path / "run/all_results.json")["train_samples"] == len(drawn) == 7
    assert "used 7 of the 14 training images" in printed


def test_the_first_stage_scores_a_labelled_subset_from_cached_features(cli, command, tmp_path, backbone_passes):
    counts = []
    for interval in (4, 8, 2):  # the first run fills the disk cache
        backbone_passes.clear()
        printed = cli("train", *command, tmp_path / str(interval), "--max_steps", 8, "--eval_steps", interval)
        counts.append(len(backbone_passes))
    assert counts[1] == counts[2]
    assert printed.count("evaluation on a subset, 2 of 5 images") == 4
    logged = [entry for entry in read_json(tmp_path / "2/trainer_state.json")["log_history"] if "eval_loss" in entry]
    uncached = ml.evaluate(tmp_path / "2", tmp_path / "data", max_eval_samples=2)
    assert logged[-1]["eval_loss"] == pytest.approx(uncached["loss"])


def test_the_loss_is_weighted_cross_entropy_and_dice():
    logits, masks, weights = torch.randn(2, 4, 5, 6), torch.randint(3, (2, 5, 6)), torch.tensor([1, 2, 0.5, 9])
    masks[0, :2] = -100
    probabilities, truths = logits.softmax(1).permute(0, 2, 3, 1)[masks >= 0], masks[masks >= 0]
    entropy = np.mean([-weights[truth] * row[truth].log() for row, truth in zip(probabilities, truths, strict=True)])
    dice = [
        2 * probabilities[truths == index, index].sum() / (probabilities[:, index].sum() + (truths == index).sum() + 1)
        for index in range(3)  # the masks have no class 3
    ]
    assert balanced_loss(logits, masks, weights, 0.5).item() == pytest.approx(entropy + 0.5 * (1 - np.mean(dice)), 1e-5)
    assert balanced_loss(logits, torch.full_like(masks, -100), weights, 1) == 0


def test_class_weights_follow_the_training_pixels(tmp_path):
    data = load_masks(mask_folders(tmp_path))
    pixels = np.bincount(torch.cat([row["mask"][row["mask"] >= 0] for row in data.rows["train"]]))
    assert class_weights(data, 1).tolist() == pytest.approx(pixels.sum() / pixels / 3)


def test_rare_crops_find_a_small_class():
    mask = np.zeros((90, 90), np.uint8)
    mask[60:64, 9:13] = 1
    rows = [{"image": noise(size=(90, 90)), "mask": mask}] * 200
    options = {"crop_size": 8, "rescale_range": (1, 1), "max_class_share": 1, "auto_augment": None}
    shares = [
        ml.SegmentationCollator(2, rare_crop_prob=chance, **options)(rows)["labels"].amax((1, 2)).float().mean()
        for chance in (0, 1)
    ]
    assert shares[0] < 0.06
    assert 0.4 < shares[1] < 0.6


@pytest.mark.parametrize(
    ("sizes", "side"),
    [
        ({(480, 360): 9}, None),
        ({(6000, 4000): 9}, 365),
        ({(100, 100): 9}, 316),
        ({(480, 360): 7, (4000, 3000): 3}, 360),
    ],
)
def test_the_working_size_follows_the_photos(sizes, side):
    assert PhotoScale(input_size="auto").for_photos(Counter(sizes)) == side


@pytest.mark.parametrize(
    ("flags", "need"),
    [
        (("--trainable", "lora", "--max_steps", 2), "over 6000 steps"),
        (("--trainable", "lora", "--max_minutes", 5, "--head_first_steps", 10**7), "minutes here"),
        (("--trainable", "lora", "--max_steps", 2, "--head_first_steps", 1), None),
        (("--max_steps", 2), None),
    ],
)
def test_an_option_that_the_run_will_not_reach_is_reported_first(cli, command, tmp_path, monkeypatch, flags, need):
    at_step(monkeypatch, 1, send(signal.SIGTERM))
    printed = cli("train", *command, tmp_path / "run", *flags, status=143)
    assert ("not to LoRA" in printed and need in printed) if need else "will not get to" not in printed


def test_averaging_flips_gives_a_mirror_image_the_mirrored_mask(tmp_path):
    folder = save(tiny(SEGMENTER), tmp_path, ml.LocalityImageProcessor(do_resize=False))
    photos = [np.array(noise()), np.array(noise())[:, ::-1]]
    for average_flips in (False, True):
        plain, mirrored = (each.mask for each in ml.predict(folder, photos, average_flips=average_flips))
        assert np.array_equal(plain, mirrored[:, ::-1]) == average_flips
