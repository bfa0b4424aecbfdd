"""A run records the photos that it trained on and held out, and is known by its data's contents."""

import shutil
import signal
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import modeling_locality as ml
from modeling_locality.core.run_record import SeenPhotos
from tests.support.files import class_folders, noise, read_json, write_image, write_recipe
from tests.support.models import assert_same_weights
from tests.support.processes import at_step, send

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


def seen(run):
    return SeenPhotos.load(run.folder / "seen_photos.json")


def test_a_run_is_never_scored_on_what_the_runs_before_it_trained_on(tmp_path):
    data = add_masks(tmp_path / "data", range(10))
    keys = {"task": "segmentation", "data": data, "max_steps": 1, "holdout_fraction": 0}
    first = ml.train(write_recipe(tmp_path), **keys, output_dir=tmp_path / "first")
    recipe = tmp_path / "further.yaml"
    recipe.write_text("locality_images: 0")
    keys |= {"model": first.folder / "checkpoint-1", "holdout_fraction": 0.2}
    with pytest.raises(ml.UserError, match="already trained on all these photos"):
        ml.train(recipe, **keys, output_dir=tmp_path / "second")

    add_masks(data, range(10, 15))
    second = ml.train(recipe, **keys, max_train_samples=2, output_dir=tmp_path / "second")
    assert second.results["eval_samples"] == 3
    assert seen(second).held_out.isdisjoint(seen(first).trained)
    assert seen(second).trained >= seen(first).trained
    (data / "masks/3.png").touch()
    assert ml.train(recipe, **keys, max_train_samples=2, output_dir=tmp_path / "second") == second


def test_models_are_compared_on_new_photos_if_one_trained_on_the_others_holdout(segmenter, tmp_path):
    data = tmp_path / "private-name"
    keys = {"task": "segmentation", "data": data, "max_steps": 1, "holdout_fraction": 0}
    models = [segmenter.folder, ml.train(write_recipe(tmp_path), **keys, output_dir=tmp_path / "all").folder]
    with pytest.raises(ml.UserError, match="All of this holdout was trained on"):
        ml.evaluate(models, data)
    add_masks(data, range(10, 14))
    assert [each["samples"] for each in ml.evaluate(models, data)["models"]] == [4, 4]


def test_an_export_and_a_run_in_one_folder_each_keep_their_holdout(segmenter, tmp_path):
    data = tmp_path / "private-name"
    keys = {"task": "segmentation", "data": data, "max_steps": 1, "output_dir": tmp_path / "both"}
    ml.train(write_recipe(tmp_path), **keys, holdout_fraction=0.3)
    graph = ml.export(segmenter.folder, tmp_path / "both")
    assert ml.evaluate(tmp_path / "both", data)["samples"] == 3
    ml.train(write_recipe(tmp_path), **keys, holdout_fraction=0.5, overwrite=True)
    assert_scores_the_holdout(segmenter, graph, data)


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


@pytest.fixture
def train(cli, tmp_path):
    flags = ("--task", "segmentation", "--max_steps", 4, "--data", add_masks(tmp_path / "data", range(10)))
    recipe = write_recipe(tmp_path)
    return lambda name, *more, **status: cli("train", recipe, *flags, "--output_dir", tmp_path / name, *more, **status)


def test_a_cut_run_does_not_resume_on_corrected_masks(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        at_step(patch, 2, send(signal.SIGTERM))
        train("run", "--overwrite", status=143)
    for path in (tmp_path / "data/masks").iterdir():
        write_image(path, 1 - np.asarray(Image.open(path)))
    assert "Its photos or their labels have changed" in train("run", status=2)
    train("run", "--overwrite")
    train("afresh")
    assert_same_weights(tmp_path / "run", tmp_path / "afresh")


def test_a_cut_run_resumes_on_a_moved_folder(train, tmp_path, monkeypatch):
    train("whole")
    with monkeypatch.context() as patch:
        at_step(patch, 2, send(signal.SIGTERM))
        train("run", status=143)
    at_step(monkeypatch, 1, lambda _: pytest.fail("it started again"))
    train("run", "--data", (tmp_path / "data").rename(tmp_path / "moved"), "--check_data", "no")
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("change", ["added", "mask", "photo"])
def test_a_finished_run_is_not_returned_for_changed_data(train, tmp_path, change):
    train("run")
    if change == "added":
        add_masks(tmp_path / "data", [10])
    elif change == "mask":
        write_image(tmp_path / "data/masks/3.png", np.eye(16, dtype=np.uint8))
    else:
        write_image(tmp_path / "data/images/3.jpg", noise(99))
    assert "holds a different run" in train("run", status=2)


def test_unchanged_data_is_not_opened_again_and_touched_data_only_once(train, tmp_path, monkeypatch):
    def is_finished_without_reading():
        with monkeypatch.context() as patch:
            patch.setattr("modeling_locality.data.labels.find_source", Mock(side_effect=AssertionError))
            return "holds this run, finished" in train("data/run")

    train("data/run")
    assert is_finished_without_reading()
    (tmp_path / "data/masks/3.png").touch()
    assert "holds this run, finished" in train("data/run")
    assert is_finished_without_reading()


def test_labels_that_the_run_read_as_sparse_are_scored_so_and_dense_ones_of_its_photos_are_not(tmp_path):
    data = add_masks(tmp_path / "data", range(10))
    dense = shutil.copytree(data, tmp_path / "dense")
    for path in (data / "masks").iterdir():
        write_image(path, np.diag(np.arange(16, dtype=np.uint8) % 2 + 1))
    keys = {"task": "segmentation", "max_steps": 1, "sparse_labels": True, "class_names": ["a", "b"]}
    run = ml.train(write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", **keys)
    assert ml.evaluate(run.folder, data.rename(tmp_path / "moved"))["num_pixels"] == 16
    assert ml.evaluate(run.folder, dense)["num_pixels"] == 16 * 16
