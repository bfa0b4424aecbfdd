"""Choosing photos to label, and the disk cache that makes the next round quick."""

import csv
import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import modeling_locality as ml
from modeling_locality.analysis.features import disk_cache
from modeling_locality.analysis.features.coverage import choose, coverage, sample_patches
from modeling_locality.analysis.features.disk_cache import DiskCache
from tests.support.files import write_image
from tests.support.models import save, tiny

COLORS = {"red": (220, 20, 20), "green": (20, 220, 20), "blue": (20, 20, 220)}

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def model(tmp_path):
    return save(tiny(), tmp_path / "model")


@pytest.fixture
def photos(tmp_path):
    """Six red photos, three green and one blue, each with its own noise."""
    rng = np.random.default_rng(0)
    for name, count in zip(COLORS, (6, 3, 1), strict=True):
        for index in range(count):
            pixels = COLORS[name] + rng.integers(-5, 5, (16, 16, 3))
            write_image(tmp_path / "photos" / f"{name}-{index}.png", pixels.astype(np.uint8))
    return tmp_path / "photos"


def colors(paths):
    return [path.name.split("-")[0] for path in paths]


def test_the_greedy_choice_by_hand():
    coverages = torch.tensor([[0.9, 0.9, 0.0], [1.0, 0.9, 0.0], [0.0, 0.0, 0.8]])
    picks = choose(coverages, torch.zeros(3), 3)
    assert [index for index, _ in picks] == [1, 2, 0]
    assert [total for _, total in picks] == pytest.approx([1.9 / 3, 0.9, 0.9])
    assert choose(coverages, torch.tensor([0.9, 0.9, 0.0]), 1)[0][0] == 2
    sample = torch.tensor([[3.0, 0.0], [1.0, 1.0]])
    assert coverage(torch.tensor([[2.0, 0.0], [0.0, -1.0]]), sample).tolist() == pytest.approx([1, 0.5**0.5])


def test_late_photos_are_sampled_as_often_as_early_ones():
    sample = sample_patches(torch.full((500, 1), float(index)) for index in range(20))
    assert len(sample) == 1500
    assert (sample >= 10).float().mean() == pytest.approx(0.5, abs=0.05)


def test_one_photo_of_each_kind_is_chosen_first(cli, model, photos, tmp_path):
    picks = ml.suggest(model, photos, count=3, input_size=16)
    assert sorted(colors(picks)) == ["blue", "green", "red"]
    cli("suggest", model, photos, "--count", 3, "--input_size", 16, "--output_dir", tmp_path / "out")
    with (tmp_path / "out/suggested.csv").open() as file:
        assert [row["file"] for row in csv.DictReader(file)] == [str(path) for path in picks]
    assert Image.open(tmp_path / "out/suggested.jpg").width > 0


def test_images_without_paths_are_named_by_index(model, photos):
    paths = sorted(photos.iterdir())
    expected = ml.suggest(model, paths, count=3, input_size=16)
    for images in ([Image.open(path) for path in paths], (np.array(Image.open(path)) for path in paths)):
        assert [paths[index] for index in ml.suggest(model, images, count=3, input_size=16)] == expected


def test_labelled_photos_are_skipped_and_count_as_covered(model, photos, tmp_path):
    for name in ("red-0.png", "green-0.png"):
        write_image(tmp_path / "data/images" / f"copy-{name}", Image.open(photos / name))
        write_image(tmp_path / "data/masks" / f"copy-{name}", np.eye(16, dtype=np.uint8))
    picks = ml.suggest(model, photos, count=8, data=tmp_path / "data", input_size=16)
    assert colors(picks)[0] == "blue"
    assert {path.name for path in photos.iterdir()} - {path.name for path in picks} == {"red-0.png", "green-0.png"}
    with pytest.raises(ml.UserError, match="only 8 unlabelled photos"):
        ml.suggest(model, photos, count=9, data=tmp_path / "data", input_size=16)


def test_a_mask_beside_its_photo_is_not_suggested(model, photos):
    write_image(photos / "red-0_mask.png", np.eye(16, dtype=np.uint8))
    picks = ml.suggest(model, photos, count=9, data=photos, input_size=16)
    assert {path.name for path in photos.iterdir()} - {path.name for path in picks} == {"red-0.png", "red-0_mask.png"}


def test_a_count_or_a_folder_that_cannot_work_is_refused(cli, model, photos, tmp_path):
    output = ("--output_dir", tmp_path / "out")
    assert "only 10 photos" in cli("suggest", model, photos, "--count", 11, *output, status=2)
    assert "at least 1" in cli("suggest", model, photos, "--count", 0, *output, status=2)
    (tmp_path / "empty").mkdir()
    assert "empty" in cli("suggest", model, tmp_path / "empty", *output, status=2)
    assert not (tmp_path / "out").exists()


def test_a_second_round_runs_the_model_only_on_what_changed(model, photos, tmp_path, backbone_passes):
    def passes(source=model, size=16):
        backbone_passes.clear()
        ml.suggest(source, photos, count=2, input_size=size)
        return len(backbone_passes)

    assert passes() == 10
    assert passes() == 0
    write_image(photos / "red-0.png")
    assert passes() == 1
    assert passes(size=24) == 10
    assert passes(save(tiny(), model)) == 10  # other weights under the same name
    assert passes(ml.LocalityViTForImageClassification.from_pretrained(model, layer_norm_eps=0.1)) == 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data.replace(b"\x00\x40" * 40, b"\x00\x40" * 39 + b"\x00\x41"),  # one 2 becomes an 8
        lambda data: data.replace(b'"0"', b'"7"'),
        lambda data: data.replace(b'"BF16"', b'"F16" '),
    ],
)
def test_a_damaged_file_is_computed_again(empty_cache, damage):
    cache = DiskCache(torch.nn.Identity(), lambda pixels: [pixels + 1], "test")
    cache(torch.ones(40))
    [path] = empty_cache.rglob("*.safetensors")
    assert damage(path.read_bytes()) != path.read_bytes()
    path.write_bytes(damage(path.read_bytes()))
    assert cache(torch.ones(40))[0].tolist() == [2] * 40


def test_the_files_used_longest_ago_are_deleted(empty_cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 40_000)
    compute = Mock(side_effect=lambda pixels: [pixels.expand(1000)])
    cache = DiskCache(torch.nn.Identity(), compute, "test")
    for value in range(1, 60):
        for path in empty_cache.rglob("*.safetensors"):  # file times are too coarse to order quick writes
            os.utime(path, (0, path.stat().st_mtime - 1))
        cache(torch.tensor([0.0]))
        cache(torch.tensor([float(value)]))
    assert compute.call_count == 60
    assert sum(path.stat().st_size for path in empty_cache.rglob("*.safetensors")) <= 40_000


@pytest.mark.parametrize("is_nearly_full", [False, True])
def test_an_unwritable_cache_only_warns(cli, model, photos, tmp_path, empty_cache, monkeypatch, is_nearly_full):
    if is_nearly_full:
        monkeypatch.setattr(disk_cache, "_SPARE_BYTES", 2**60)
    else:
        empty_cache.write_text("a file is in the folder's place")
    printed = cli("suggest", model, photos, "--count", 2, "--input_size", 16, "--output_dir", tmp_path / "out")
    assert printed.count("the cache cannot be written") == 1
    assert (tmp_path / "out/suggested.csv").exists()
