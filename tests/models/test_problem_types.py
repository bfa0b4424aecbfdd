import math

import pytest
import torch
import transformers as hf

from modeling_locality import convert, predict
from tests.support.files import class_folders, noise, read_json, write_recipe
from tests.support.models import SIZES, save, tiny


def with_logits(logits, **fields):
    model = tiny(num_labels=len(logits), **fields)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor(logits)
    return model


@pytest.mark.parametrize(
    ("problem_type", "logits", "labels", "loss"),
    [
        ("regression", [2.0, 0.0], [[1.0, 3.0]], 5),
        ("regression", [2.0], [0.5], 2.25),
        (None, [2.0], [0.5], 2.25),
        ("multi_label_classification", [0.0, math.log(3)], [[1.0, 1.0]], (math.log(2) + math.log(4 / 3)) / 2),
        ("single_label_classification", [0.0, math.log(3)], [[1]], math.log(4 / 3)),
        (None, [2.0, 0.0, 0.0], [[0.7, 0.3, 0.0]], 0.8395),
    ],
)
def test_losses_by_hand(problem_type, logits, labels, loss):
    model = with_logits(logits, problem_type=problem_type)
    assert model(torch.zeros(1, 3, 16, 16), labels=torch.tensor(labels)).loss.item() == pytest.approx(loss, abs=1e-4)
    assert model.config.problem_type == problem_type


@pytest.mark.parametrize(("problem_type", "score"), [("regression", 2), ("multi_label_classification", 0.8808)])
def test_predictions_follow_the_problem_type(problem_type, score):
    [prediction] = predict(with_logits([2.0, 1.0], problem_type=problem_type), noise())
    assert prediction.scores == pytest.approx([score], abs=1e-4)


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_convert_keeps_it_and_can_set_it(problem_type):
    swin = hf.SwinConfig(
        image_size=16, embed_dim=8, depths=[1], num_heads=[1], window_size=2, problem_type=problem_type
    )
    theirs = hf.ViTForImageClassification(hf.ViTConfig(**SIZES, problem_type=problem_type))
    for source in (theirs, hf.SwinForImageClassification(swin), tiny(problem_type=problem_type)):
        assert convert(source, use_gaussian_bias=True).config.problem_type == problem_type
    assert convert(tiny(), problem_type=problem_type).config.problem_type == problem_type


def test_a_recipe_trains_a_multi_label_source_as_a_single_label_model(cli, tmp_path):
    source = tiny(problem_type="multi_label_classification", id2label={0: "blue", 1: "green", 2: "red"})
    flags = ("--model", save(source, tmp_path / "source"), "--data", class_folders(tmp_path / "data"))
    cli("train", write_recipe(tmp_path), *flags, "--max_steps", 1, "--output_dir", tmp_path / "run")
    assert read_json(tmp_path / "run/config.json").get("problem_type") is None
