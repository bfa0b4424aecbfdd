"""A run records the photos that it trained on and held out, by their contents."""

import shutil

import numpy as np
import pytest
from PIL import Image

import modeling_locality as ml
from tests.support.files import class_folders, noise, read_json, write_image, write_recipe

pytestmark = pytest.mark.usefixtures("blank_plots")


def add_masks(root, indices):
    for index in indices:
        photo = noise(index)
        write_image(root / f"images/{index}.jpg", photo)
        write_image(root / f"masks/{index}.png", (np.asarray(photo)[..., 0] > 128).astype(np.uint8))
    return root


@pytest.fixture
def segmenter(tmp_path):
    data = add_masks(tmp_path / "private-name", range(10))
    return ml.train(write_recipe(tmp_path), task="segmentation", data=data, max_steps=2, output_dir=tmp_path / "run")


def assert_scores_the_holdout(run, model, data):
    scores = ml.evaluate(model, data)
    assert scores["samples"] == 1
    assert scores["loss"] == pytest.approx(run.results["eval_loss"], abs=1e-5)


def test_the_holdout_is_found_after_the_folder_has_grown_moved_and_been_converted(segmenter, tmp_path):
    data = add_masks(tmp_path / "private-name", range(10, 15))
    assert_scores_the_holdout(segmenter, segmenter.folder, data)
    data = data.rename(tmp_path / "moved")
    assert_scores_the_holdout(segmenter, segmenter.folder / "checkpoint-2", data)
    for index in range(15):
        Image.open(data / f"images/{index}.jpg").save(data / f"images/new{index}.png")
        (data / f"images/{index}.jpg").unlink()
        (data / f"masks/{index}.png").rename(data / f"masks/new{index}.png")
    assert_scores_the_holdout(segmenter, segmenter.folder, data)


def test_a_copied_export_knows_the_holdout_and_no_folder(segmenter, tmp_path):
    copy = shutil.copytree(ml.export(segmenter.folder, tmp_path / "exported").parent, tmp_path / "else/where")
    shutil.rmtree(segmenter.folder)
    assert_scores_the_holdout(segmenter, copy, tmp_path / "private-name")
    for path in copy.glob("*.json"):
        assert "private-name" not in path.read_text()
        assert "../run" not in path.read_text()


def test_other_data_is_scored_whole_except_for_training_photos(segmenter, tmp_path, caplog):
    assert ml.evaluate(segmenter.folder, add_masks(tmp_path / "other", range(20, 24)))["samples"] == 4
    shutil.copytree(add_masks(tmp_path / "private-name", range(20, 24)), tmp_path / "split/val")
    assert ml.evaluate(segmenter.folder, tmp_path / "split")["samples"] == 1 + 4
    assert "9 photos are left out of the score" in caplog.text


def test_a_photo_in_both_splits_is_scored_neither_by_train_nor_by_evaluate(tmp_path):
    data = class_folders(tmp_path / "data", train=6, test=3)
    shutil.copy(data / "train/red/0.png", data / "test/red/again.png")
    run = ml.train(write_recipe(tmp_path), data=data, max_steps=1, output_dir=tmp_path / "run")
    assert run.results["eval_samples"] == ml.evaluate(run.folder, data)["samples"] == 3
    assert ml.evaluate(run.folder, data, eval_split="train")["samples"] == 6
    assert read_json(run.folder / "run.json")["holdout"] is None
