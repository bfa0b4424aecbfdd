"""`holdout_fraction: 0` trains on every image, and scores nothing."""

import csv
import shutil
import signal
from unittest.mock import Mock

import pytest
from huggingface_hub import ModelCard

import modeling_locality as ml
from tests.support.files import TINY_DINO, class_folders, mask_folders, read_json, write_images, write_recipe
from tests.support.models import assert_same_weights, save, tiny
from tests.support.processes import at_step, send

pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.fixture
def train(cli, tmp_path):
    command = ("train", write_recipe(tmp_path), "--data", class_folders(tmp_path / "data", train=6, test=3))
    short = ("--holdout_fraction", 0, "--max_steps", 4, "--logging_steps", 1)
    return lambda name, *flags, **status: cli(*command, *short, "--output_dir", tmp_path / name, *flags, **status)


@pytest.fixture
def no_evaluation(monkeypatch):
    monkeypatch.setattr(ml.LocalityTrainer, "evaluate", Mock(side_effect=AssertionError("The run evaluated.")))


def assert_unscored(folder, printed, num_images):
    results = read_json(folder / "all_results.json")
    assert results["train_samples"] == num_images
    assert [name for name in results if name.startswith("eval")] == []
    card = ModelCard.load(folder / "README.md")
    assert not card.data.eval_results
    for text in (printed, card.text, (folder / "report/report.html").read_text()):
        assert "There is no score, because no image was held out from training." in text
    assert (folder / "report/curves_1.png").exists()


@pytest.mark.parametrize("flags", [("--eval_on_start", "--eval_steps", 2), TINY_DINO])
def test_every_image_is_trained_on_and_the_test_split_stays_unused(train, tmp_path, no_evaluation, flags):
    flags = (*flags, "--locality_images", 4)
    printed = train("run", *flags)
    assert "these splits stay unused: test" in printed
    assert_unscored(tmp_path / "run", printed, 6)
    assert read_json(tmp_path / "run/report/metrics.json")["settings"]["data"] == "a sample of the training images"
    assert "There is no score" in train("run", *flags)  # the finished run


def test_dino_without_labels(train, tmp_path, no_evaluation):
    photos = write_images(tmp_path / "photos", "a.png", "b.png")
    printed = train("run", *TINY_DINO, "--data", photos)
    assert_unscored(tmp_path / "run", printed, 2)


def test_a_cut_run_ends_the_same(train, tmp_path, monkeypatch, no_evaluation):
    train("whole")
    at_step(monkeypatch, 2, send(signal.SIGTERM))
    train("cut", "--locality_images", 0, status=143)
    assert_unscored(tmp_path / "cut", train("cut"), 6)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_one_mask_trains_within_a_time_and_is_never_taken_for_held_out(cli, tmp_path, no_evaluation):
    data = mask_folders(tmp_path / "data", train=1, val=0)
    run = tmp_path / "run"
    command = ("train", "segmentation/fast", "--model", save(tiny(), tmp_path / "source"), "--data", data)
    command += ("--crop_size", 16, "--input_size", "none", "--bf16", "no", "--head_first_steps", 2)
    command += ("--max_minutes", 60, "--max_steps", 4, "--output_dir", run)
    assert "--holdout_fraction 0`" in cli(*command, status=2)
    assert_unscored(run, cli(*command, "--holdout_fraction", 0), 1)

    assert "the score is of training images" in cli("evaluate", run, "--data", data, "--output_dir", tmp_path / "own")
    assert read_json(tmp_path / "own/results.json")["split"] == "train"
    twice = shutil.copytree(data, tmp_path / "twice")
    for folder, suffix in (("images", "jpg"), ("masks", "png")):
        shutil.copy(data / f"{folder}/train/0.{suffix}", twice / f"{folder}/train/1.{suffix}")
    assert "none can be held out" in cli("evaluate", run, "--data", twice, "--holdout_fraction", 0.5, status=2)
    assert "leaves nothing to score" in cli("evaluate", run, "--data", data, "--holdout_fraction", 0, status=2)
    other = mask_folders(tmp_path / "other", train=1, val=2)
    assert "training images" not in cli("evaluate", run, "--data", other, "--output_dir", tmp_path / "scores")
    assert read_json(tmp_path / "scores/results.json")["samples"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--early_stopping_patience", 2), "no score to follow"),
        (("--load_best_model_at_end",), "no score to follow"),
        (("--lr_scheduler_type", "reduce_lr_on_plateau"), "no score to follow"),
        (("--eval_split", "test"), "Give one of them"),
        (("--holdout_fraction", -0.1), "greater than or equal to 0"),
    ],
)
def test_what_needs_a_score_is_refused(train, flags, message):
    assert message in train("run", *flags, status=2)


def test_check_suggests_it_for_few_images_and_accepts_it(cli, tmp_path):
    data = class_folders(tmp_path / "data", train=6)
    shutil.rmtree(data / "test")
    command = ("check", data, "--output_dir", tmp_path / "check")
    assert "--holdout_fraction 0`" in cli(*command)
    printed = cli(*command, "--holdout_fraction", 0)
    assert "scored on: no images" in printed
    assert "The score rests" not in printed


def test_a_study_leaves_the_scores_cell_empty(cli, tmp_path):
    write_recipe(tmp_path)
    study = tmp_path / "study.yaml"
    study.write_text("recipe: tiny.yaml\nset: {max_steps: 2, locality_images: 0}\ngrid: {holdout_fraction: [0.5, 0]}\n")
    cli("study", study, "--data", class_folders(tmp_path / "data", train=6), "--output_dir", tmp_path / "study")
    scored, unscored = csv.DictReader((tmp_path / "study/summary.csv").read_text().splitlines())
    assert 0 <= float(scored["accuracy_mean"]) <= 1
    assert unscored["seeds"] == "1"
    assert unscored["accuracy_mean"] == ""
