"""Runs that follow the clock, stop early, or train adapters."""

import signal
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import modeling_locality as ml
from modeling_locality.analysis.protocols.classification import ClassificationScorer
from modeling_locality.commands.recipes.recipe import Recipe
from tests.support.files import TINY_DINO, class_folders, mask_folders, read_json, write_recipe
from tests.support.models import assert_same_weights, save, tiny
from tests.support.processes import at_step, send

pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.fixture
def train(cli, tmp_path):
    command = ("train", write_recipe(tmp_path), "--data", class_folders(tmp_path / "data", test=6))
    return lambda name, *flags, **status: cli(*command, "--output_dir", tmp_path / name, *flags, **status)


@pytest.fixture
def three_second_steps(monkeypatch):
    """A clock that only training steps move."""
    clock, original = Mock(), ml.LocalityTrainer.training_step
    clock.monotonic.return_value = 0

    def training_step(self, *args):
        clock.monotonic.return_value += 3
        return original(self, *args)

    monkeypatch.setattr(ml.LocalityTrainer, "training_step", training_step)
    for module in ("training.time_budget", "commands.train"):
        monkeypatch.setattr(f"modeling_locality.{module}.time", clock)
    return clock


def logged(folder, name):
    return {
        entry["step"]: entry[name] for entry in read_json(folder / "trainer_state.json")["log_history"] if name in entry
    }


def test_the_schedule_and_the_intervals_follow_the_clock(train, tmp_path, three_second_steps):
    train("run", "--max_minutes", 1, "--logging_steps", 1, "--eval_steps", 0.25, "--warmup_steps", 0.1)
    rates = logged(tmp_path / "run", "learning_rate")
    expected = [0.01 * min(step / 2, (20 - step) / 18) for step in range(20)]
    assert list(rates.values()) == pytest.approx(expected)
    assert list(logged(tmp_path / "run", "eval_loss")) == [5, 10, 15, 20]


@pytest.mark.parametrize("schedule", [("--eval_steps", 0.05), ("--eval_steps", 2), ("--eval_strategy", "epoch")])
def test_evaluations_take_under_a_tenth_of_the_budget(train, tmp_path, monkeypatch, three_second_steps, schedule):
    original = ClassificationScorer.add

    def add(self, model, batch):
        three_second_steps.monotonic.return_value += 1.25  # all six images would take 7.5 of the 60 seconds
        original(self, model, batch)

    monkeypatch.setattr(ClassificationScorer, "add", add)
    printed = train("run", "--max_minutes", 1, "--per_device_eval_batch_size", 1, *schedule)
    scored = list(logged(tmp_path / "run", "eval_samples").values())
    assert set(scored) == {1}
    assert 2 <= len(scored) <= 4
    assert "evaluation on a subset, 1 of 6 images" in printed
    results = read_json(tmp_path / "run/all_results.json")
    assert results["step"] == 19
    assert results["eval_samples"] == 6


@pytest.mark.parametrize(("step", "flags"), [(7, ()), (20, ()), (7, TINY_DINO)])
def test_resuming_keeps_the_budget(train, tmp_path, monkeypatch, three_second_steps, step, flags):
    flags = (*flags, "--max_minutes", 1, "--warmup_steps", 3)
    train("whole", *flags)
    at_step(monkeypatch, step, send(signal.SIGTERM))
    train("cut", *flags, status=143)
    train("cut", *flags)
    assert read_json(tmp_path / "cut/all_results.json")["step"] == 20
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_length_in_minutes_and_one_in_steps_displace_each_other_unless_given_together(train, tmp_path):
    assert Recipe.load("segmentation/finetune", {"max_minutes": 30}).value("max_steps") == -1
    assert Recipe.load("segmentation/fast", {"max_steps": 30}).value("max_minutes") is None
    train("run", "--max_minutes", 60, "--max_steps", 3)
    train("epoch", "--max_minutes", 60, "--num_train_epochs", 1, "--warmup_steps", 4, "--logging_steps", 1)
    assert [read_json(tmp_path / name / "all_results.json")["step"] for name in ("run", "epoch")] == [3, 6]
    assert logged(tmp_path / "epoch", "learning_rate")[1] == pytest.approx(0.01 / 4)


def test_a_budget_that_is_spent_at_the_start_still_gives_a_model(train, tmp_path):
    assert "Reading the data and the model took" in train("run", "--max_minutes", 1e-6)
    assert read_json(tmp_path / "run/all_results.json")["step"] == 1


@pytest.mark.parametrize("cut_at", [None, 5, 8])
def test_early_stopping_keeps_the_best_score(train, tmp_path, monkeypatch, cut_at):
    script = {2: 0.3, 4: 0.9, 6: 0.5, 8: 0.9}
    original = ml.LocalityTrainer.evaluation_loop

    def evaluation_loop(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        output.metrics["eval_accuracy"] = script[self.state.global_step]
        return output

    monkeypatch.setattr(ml.LocalityTrainer, "evaluation_loop", evaluation_loop)
    flags = ("--early_stopping_patience", 2, "--eval_steps", 2, "--max_steps", 30)
    if cut_at:
        at_step(monkeypatch, cut_at, send(signal.SIGTERM))
        train("run", *flags, status=143)
    assert "Stopping early" in train("run", *flags)
    assert list(logged(tmp_path / "run", "eval_loss")) == [2, 4, 6, 8]
    assert_same_weights(tmp_path / "run", tmp_path / "run/checkpoint-4")


def test_lora_is_merged_into_a_plain_model_that_scores_the_same(cli, tmp_path):
    source, data = save(tiny(), tmp_path / "source"), class_folders(tmp_path / "data", test=6)
    keys = {"trainable": "lora", "lora_rank": 2, "learning_rate": 0.02, "max_steps": 4, "eval_steps": 2, "bf16": False}
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    run = ml.train("classification/finetune", model=source, data=data, output_dir=tmp_path / "run", **keys, **worst)
    assert ml.evaluate(run.folder, data)["loss"] == pytest.approx(run.results["eval_loss"], abs=1e-5)
    assert_same_weights(run.folder, run.folder / f"checkpoint-{run.results['step']}")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, run.folder))
    assert before.keys() == after.keys()
    for name in before:
        if name.startswith("vit."):
            change, is_adapted = after[name] - before[name], name.endswith(("proj.weight", "fc1.weight", "fc2.weight"))
            assert torch.linalg.matrix_rank(change, atol=1e-5) == 2 if is_adapted else not change.any()


@pytest.mark.parametrize(("head_steps", "joins"), [(8, True), (13, False)])
def test_the_backbone_joins_only_with_half_the_time_left(tmp_path, monkeypatch, three_second_steps, head_steps, joins):
    source = save(tiny(), tmp_path / "source")
    keys = {"model": source, "data": mask_folders(tmp_path / "data"), "output_dir": tmp_path / "run", "max_minutes": 1}
    keys |= {"head_first_steps": head_steps, "input_size": None, "crop_size": 16, "locality_images": 0}
    at_step(monkeypatch, 15, send(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        ml.train("segmentation/fast", **keys)
    run = ml.train("segmentation/fast", **keys)
    before, after = (load_file(folder / "model.safetensors")["vit.layernorm.bias"] for folder in (source, run.folder))
    assert torch.equal(before, after) != joins
    resumed_steps, batch_size = 5, 4
    rate = resumed_steps * batch_size / run.results["train_runtime"]
    assert run.results["train_samples_per_second"] == pytest.approx(rate, rel=0.01)
