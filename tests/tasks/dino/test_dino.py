import os
import signal

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel

from modeling_locality import LocalityImageProcessor, LocalityViTModel
from modeling_locality.tasks.dino.collator import MultiCropCollator
from modeling_locality.tasks.dino.model import DinoOptions, dino_loss
from modeling_locality.tasks.dino.trainer import DinoTrainer
from tests.support.files import TINY_DINO, class_folders, noise, read_json, write_images, write_recipe
from tests.support.models import assert_same_weights


@pytest.fixture
def train(cli, tmp_path):
    command = (
        "train",
        write_recipe(tmp_path),
        "--data",
        class_folders(tmp_path / "data"),
        *TINY_DINO,
        "--pooling",
        "prr",
    )
    return lambda folder, *flags, status=0: cli(*command, "--output_dir", tmp_path / folder, *flags, status=status)


def test_the_loss_is_the_mean_over_pairs_of_different_views():
    teacher, student, center = torch.randn(2, 3, 7) / 9, torch.randn(5, 3, 7), torch.randn(7) / 9
    pairs = [
        torch.nn.functional.cross_entropy(student[j] / 0.1, ((teacher[i] - center) / 0.04).softmax(1))
        for i in range(2)
        for j in range(5)
        if i != j
    ]
    torch.testing.assert_close(dino_loss(teacher, student, center, DinoOptions()), torch.stack(pairs).mean())


def test_views_follow_their_seeds_and_the_papers_odds():
    raw = LocalityImageProcessor(do_rescale=False, do_normalize=False)
    collator = MultiCropCollator(image_processor=raw, crop_size=12, local_crop_size=6, num_local_crops=3)
    rows = [{"image": Image.new("RGB", (16, 16), (250, 200, 190)), "sample_seed": seed} for seed in range(400)]
    views = collator(rows)
    assert views["global_views"].shape == (2, 400, 3, 12, 12) and views["local_views"].shape == (3, 400, 3, 6, 6)
    assert 0.15 < (views["local_views"].std(2) == 0).float().mean() < 0.4  # grey, or jittered to white
    dark = (views["global_views"][:, :, 0] < 127).float().mean((1, 2, 3))  # solarised
    assert dark[0] == 0 and 0.13 < dark[1] < 0.27
    noisy = [{"image": noise(), "sample_seed": seed} for seed in range(3)]
    assert torch.equal(collator(noisy[2:])["local_views"][:, 0], collator(noisy)["local_views"][:, 2])


def test_the_teacher_the_prototypes_and_the_decay_follow_their_schedules(train, tmp_path):
    train("run", "--save_strategy", "steps", "--save_steps", 1, "--save_total_limit", 20, "--teacher_momentum", 0.5)
    states = {step: load_file(tmp_path / f"run/checkpoint-{step}/dino_state.safetensors") for step in (1, 6, 7)}
    name = "encoder.layers.0.mlp.fc1.weight"
    # Step 7 of 12 starts halfway, where the cosine has taken the momentum from 0.5 to 0.75.
    torch.testing.assert_close(
        states[7][f"teacher.{name}"], 0.75 * states[6][f"teacher.{name}"] + 0.25 * states[7][f"student.{name}"]
    )
    first, frozen, thawed = (state["student.head.prototypes.weight"] for state in states.values())
    assert torch.equal(first, frozen) and not torch.equal(frozen, thawed) and states[1]["center"].any()
    groups = torch.load(tmp_path / "run/checkpoint-7/optimizer.pt")["param_groups"]
    assert [group["weight_decay"] for group in groups] == pytest.approx([0.22, 0])


def test_resuming_is_exact_and_the_result_is_an_ordinary_backbone(train, cli, tmp_path, monkeypatch):
    train("whole", "--locality_images", 4, "--drop_path_rate", 0.2, "--gradient_checkpointing")
    original = DinoTrainer.training_step

    def step(self, *args):
        if self.state.global_step == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(DinoTrainer, "training_step", step)
        train("broken", "--drop_path_rate", 0.2, status=143)
    train("broken", "--drop_path_rate", 0.2)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    model = AutoModel.from_pretrained(tmp_path / "whole")
    state = load_file(tmp_path / "whole/checkpoint-12/dino_state.safetensors")
    assert type(model) is LocalityViTModel and torch.equal(
        model.layernorm.bias, state["teacher.encoder.layernorm.bias"]
    )
    still = ("--model", tmp_path / "whole", "--data", tmp_path / "data", "--learning_rate", 0, "--max_steps", 1)
    for recipe in (write_recipe(tmp_path), tmp_path / "whole/recipe.yaml"):
        cli("train", recipe, *still, "--output_dir", tmp_path / recipe.stem)
        torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / recipe.stem).state_dict(), model.state_dict())


def test_the_logged_knn_score_is_that_of_the_saved_teacher(train, cli, tmp_path):
    """On digits, where this model is far from both chance and perfect, so that two scores do not agree by default."""
    data = ("--data", "demo:digits", "--max_train_samples", 200)
    train("run", *data, "--max_steps", 5)
    cli("evaluate", tmp_path / "run", *data, "--protocol", "knn", "--output_dir", tmp_path)
    logged = read_json(tmp_path / "run/all_results.json")["eval_knn_accuracy"]
    assert 0.12 < logged < 0.9 and read_json(tmp_path / "results.json")["accuracy"] == logged


def test_layer_decay_counts_the_students_blocks_alone(train, tmp_path):
    train("run", "--layer_decay", 0.5, "--max_steps", 1, "--learning_rate", 0.08)
    groups = torch.load(tmp_path / "run/checkpoint-1/optimizer.pt")["param_groups"]
    assert sorted({group["initial_lr"] for group in groups}) == [0.01, 0.02, 0.04, 0.08]


@pytest.mark.parametrize("flags", [(), ("--layer_decay", 0.5)])
def test_the_decay_rises_from_zero_too(train, tmp_path, flags):
    for name, first, last in (("zero", 0, 0.9), ("almost", 1e-12, 0.9), ("never", 0, 0)):
        options = ("--weight_decay", first, "--final_weight_decay", last, "--teacher_momentum", 0, "--max_steps", 3)
        train(name, *options, *flags, "--optim", "sgd")
    assert_same_weights(tmp_path / "zero", tmp_path / "almost", atol=1e-6)
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "zero", tmp_path / "never", atol=1e-5)


def test_it_needs_no_labels(train, tmp_path):
    train(
        "run",
        "--data",
        write_images(tmp_path / "photos", *(f"{index}.png" for index in range(5))),
        "--locality_images",
        2,
    )
    results = read_json(tmp_path / "run/all_results.json")
    assert results["train_samples"] == 5 and "eval_knn_accuracy" not in results and results["eval_min_mad"] > 0
