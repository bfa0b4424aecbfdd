"""What users stored with a released version must keep opening. Never regenerate these files."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForImageClassification, AutoModelForSemanticSegmentation

from modeling_locality import analyze
from tests.support.files import read_json
from tests.support.processes import ROOT


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    for name in ("format-1.zip", "format-2.zip"):
        shutil.unpack_archive(ROOT / "tests/released" / name, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["finished", "jumbo-rope", "swin", "test-time"])
def test_checkpoints_give_the_logits_that_they_gave(name):
    expected = load_file("expected.safetensors")
    auto_class = AutoModelForImageClassification if name == "finished" else AutoModelForSemanticSegmentation
    logits = auto_class.from_pretrained(name)(expected["pixel_values"]).logits
    torch.testing.assert_close(logits, expected[name], atol=1e-4, rtol=1e-4)


def test_a_finished_run_is_recognised_and_its_history_and_metrics_keep_their_keys(cli, tmp_path):
    assert "holds this run, finished" in cli("train", "finished/recipe.yaml")
    result, stored = (
        analyze("finished", "demo:digits", max_images=2),
        read_json(tmp_path / "finished/report/metrics.json"),
    )
    assert len(result.history) == 2
    assert stored.keys() - {"format_version"} <= result.to_dict().keys()


def test_an_interrupted_run_resumes(cli, tmp_path):
    before = read_json(tmp_path / "interrupted/checkpoint-3/trainer_state.json")["log_history"]
    cli("train", "interrupted/recipe.yaml")
    after = read_json(tmp_path / "interrupted/trainer_state.json")
    assert after["global_step"] == 4
    assert after["log_history"][: len(before)] == before


def test_an_interrupted_run_resumes_though_its_recipe_has_gained_the_mimetic_start(cli, tmp_path):
    keys = yaml.safe_load((tmp_path / "interrupted/recipe.yaml").read_text())
    pooling = keys.pop("pooling")
    (tmp_path / "retuned.yaml").write_text(yaml.safe_dump(keys | {"mimetic_init": True}))
    cli("train", "retuned.yaml")
    config = read_json(tmp_path / "interrupted/config.json")
    assert config["pooling"] == pooling != "cls"
    assert not config["mimetic_init"]


@pytest.mark.parametrize("name", ["classifier", "dino", "lora", "timed"])
def test_a_cut_run_of_format_2_ends_as_that_release_ended_it(cli, blank_plots, name):
    at_the_cut = {key: value.clone() for key, value in load_file(f"cut/{name}/checkpoint-3/model.safetensors").items()}
    cli("train", f"cut/{name}/recipe.yaml")
    resumed = load_file(f"cut/{name}/model.safetensors")
    expected = load_file(f"uncut/{name}.safetensors")
    assert resumed.keys() == expected.keys()
    # Another processor rounds differently, so the error is compared with how far the remaining steps move the weights.
    assert distance(resumed, expected) < 0.05 * distance(at_the_cut, expected)


def distance(first, second):
    """The keys' biases are left out: their true gradient is 0, so Adam moves them by rounding errors alone."""
    return sum((first[name] - second[name]).abs().sum() for name in first if not name.endswith("k_proj.bias"))
