"""What users stored with a released version must keep opening. Never regenerate these files."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageClassification, AutoModelForSemanticSegmentation

from modeling_locality import analyze, evaluate, predict, train
from modeling_locality.commands.migration import migrate, seen_photos
from modeling_locality.commands.recipes.recipe import Recipe
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions
from tests.support.files import class_folders, read_json, write_recipe
from tests.support.processes import ROOT


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda version: shutil.unpack_archive(ROOT / f"tests/released/format-{version}.zip", tmp_path)


@pytest.mark.parametrize(
    ("version", "name", "auto_class"),
    [
        (1, "finished", AutoModelForImageClassification),
        *[(1, name, AutoModelForSemanticSegmentation) for name in ("jumbo-rope", "swin", "test-time")],
        *[(3, name, AutoModelForImageClassification) for name in ("gated", "jumbo", "swin")],
        *[(3, name, AutoModelForSemanticSegmentation) for name in ("finished", "guided")],
    ],
)
def test_checkpoints_give_the_logits_that_they_gave(unpack, version, name, auto_class):
    unpack(version)
    expected = load_file("expected.safetensors")
    logits = auto_class.from_pretrained(name)(expected["pixel_values"]).logits
    torch.testing.assert_close(logits, expected[name], atol=1e-4, rtol=1e-4)


def test_a_finished_run_is_recognised_and_its_history_and_metrics_keep_their_keys(cli, unpack, tmp_path):
    unpack(1)
    assert "holds this run, finished" in cli("train", "finished/recipe.yaml")
    result, stored = (
        analyze("finished", "demo:digits", max_images=2),
        read_json(tmp_path / "finished/report/metrics.json"),
    )
    assert len(result.history) == 2
    assert stored.keys() - {"format_version"} <= result.to_dict().keys()


def test_an_interrupted_run_resumes(cli, unpack, tmp_path):
    unpack(1)
    before = read_json(tmp_path / "interrupted/checkpoint-3/trainer_state.json")["log_history"]
    cli("train", "interrupted/recipe.yaml")
    after = read_json(tmp_path / "interrupted/trainer_state.json")
    assert after["global_step"] == 4
    assert after["log_history"][: len(before)] == before


def test_an_interrupted_run_resumes_though_its_recipe_has_gained_the_mimetic_start(cli, unpack, tmp_path):
    unpack(1)
    keys = yaml.safe_load((tmp_path / "interrupted/recipe.yaml").read_text())
    pooling = keys.pop("pooling")
    (tmp_path / "retuned.yaml").write_text(yaml.safe_dump(keys | {"mimetic_init": True}))
    cli("train", "retuned.yaml")
    config = read_json(tmp_path / "interrupted/config.json")
    assert config["pooling"] == pooling != "cls"
    assert not config["mimetic_init"]


@pytest.mark.parametrize(
    ("version", "name"),
    [(2, "classifier"), (2, "dino"), (2, "lora"), (2, "timed"), (3, "fast-head"), (3, "fast-backbone")],
)
def test_a_cut_run_ends_as_its_release_ended_it(cli, blank_plots, unpack, version, name):
    unpack(version)
    at_the_cut = {key: value.clone() for key, value in load_file(f"cut/{name}/checkpoint-3/model.safetensors").items()}
    cli("train", f"cut/{name}/recipe.yaml")
    resumed = load_file(f"cut/{name}/model.safetensors")
    expected = load_file(f"uncut/{name}.safetensors")
    assert resumed.keys() == expected.keys()
    # Another processor rounds differently, so the error is compared with how far the remaining steps move the weights.
    assert distance(resumed, expected) < 0.05 * distance(at_the_cut, expected)


def test_a_cut_run_with_muon_stops_early_at_the_same_step_and_keeps_its_best_weights(cli, unpack, tmp_path):
    unpack(3)
    cli("train", "cut/muon/recipe.yaml")
    state = read_json(tmp_path / "cut/muon/trainer_state.json")
    assert (state["global_step"], state["best_global_step"]) == (5, 2)
    torch.testing.assert_close(load_file("cut/muon/model.safetensors"), load_file("uncut/muon.safetensors"))


@pytest.mark.parametrize("name", ["finished", "exported"])
def test_a_run_of_format_3_and_its_export_give_the_masks_and_the_score_that_they_gave(cli, unpack, tmp_path, name):
    unpack(3)
    assert "holds this run, finished" in cli("train", "finished/recipe.yaml")
    for prediction in predict(name, "masks/images"):
        expected = Image.open(tmp_path / "predicted/masks" / prediction.name.replace(".jpg", ".png"))
        assert (prediction.mask == np.asarray(expected)).mean() > 0.99
    scores = evaluate(name, "masks")
    assert scores["samples"] == 1
    assert scores["mean_iou"] == pytest.approx(read_json(tmp_path / "finished/all_results.json")["eval_mean_iou"], 0.01)


def test_a_run_that_starts_from_a_stored_one_is_scored_on_no_photo_that_it_trained_on(blank_plots, unpack, tmp_path):
    unpack(3)
    (tmp_path / "further.yaml").write_text("task: segmentation\nlocality_images: 0")
    run = train("further.yaml", model="finished", data="masks", max_steps=1, holdout_fraction=0.3, output_dir="further")
    assert run.results["eval_samples"] == 1
    assert seen_photos("further").held_out == seen_photos("finished", "masks").held_out


def as_format_1(run, num_trained):
    """Make a cut run of format 1 that held out a tenth of `data`. The stored ones have a test split."""
    record = read_json(run / "run.json")
    del record["data_version"], record["conditions"]["unlabelled images"]
    record["conditions"] = {name: value for name, value in record["conditions"].items() if "the data" not in name}
    record["conditions"]["training images"] = num_trained
    record["holdout"]["data"] = "/moved/since"
    (run / "run.json").write_text(json.dumps(record))
    for name in ("all_results.json", "seen_photos.json", ".locality-files.jsonl"):
        (run / name).unlink()


def test_a_run_of_format_1_keeps_its_holdout(blank_plots, tmp_path):
    data = class_folders(tmp_path / "data", train=20) / "train"
    start = partial(train, write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", num_train_epochs=1)
    as_format_1(start().folder, num_trained=18)
    for _ in range(2):  # worked out from the old record, and then recorded by the resumed run
        options = DataOptions(data=str(data), seen=seen_photos(tmp_path / "run", str(data)))
        scored = load_labelled(options, with_train=False).rows["eval"]
        assert [row["name"] for row in scored] == ["green/13.png", "red/0.png"]  # as that release chose them
        assert start().results["train_samples"] == 18


@pytest.mark.parametrize(
    ("version", "run", "photo"), [(2, "lora", "masks/*/train/0.*"), (3, "muon", "classes/*/*/1.*")]
)
def test_a_cut_run_whose_data_reads_otherwise_is_told_how_to_go_on(cli, unpack, tmp_path, version, run, photo):
    unpack(version)
    for path in tmp_path.glob(photo):
        path.unlink()
    checkpoint = max((tmp_path / "cut" / run).glob("checkpoint-*")).relative_to(tmp_path)
    assert f"--model {checkpoint}` and another" in cli("train", f"cut/{run}/recipe.yaml", status=2)
    flags = ("--model", checkpoint, "--output_dir", "next", "--max_steps", 1, "--locality_images", 0)
    cli("train", f"cut/{run}/recipe.yaml", *flags)


def test_an_old_run_whose_data_has_changed_says_that_its_holdout_is_unknown(unpack, tmp_path, caplog):
    unpack(3)
    for path in tmp_path.glob("masks/*/0.*"):
        path.unlink()
    assert evaluate("finished", "masks")["samples"] == 9
    assert "the photos that it held out are not known" in caplog.text


def distance(first, second):
    """The keys' biases are left out: their true gradient is 0, so Adam moves them by rounding errors alone."""
    return sum((first[name] - second[name]).abs().sum() for name in first if not name.endswith("k_proj.bias"))


def test_a_cut_run_keeps_the_plain_gate_that_its_added_bias_began_with(cli, blank_plots, unpack, tmp_path):
    unpack("3-gate")
    at_the_cut = {key: value.clone() for key, value in load_file("cut/checkpoint-3/model.safetensors").items()}
    cli("train", "cut/recipe.yaml")
    assert read_json(tmp_path / "cut/config.json")["gaussian_bias_gate_scale"] is None
    expected = load_file("uncut.safetensors")
    assert distance(load_file("cut/model.safetensors"), expected) < 0.05 * distance(at_the_cut, expected)


def test_a_cut_segmenter_keeps_what_auto_chose_though_its_recipe_has_gained_calibration(unpack, tmp_path):
    unpack(3)
    folder = tmp_path / "cut/fast-head"
    keys = yaml.safe_load((folder / "recipe.yaml").read_text())
    keys |= {"input_size": "auto", "cutmix_views": "auto", "max_minutes": 0.1}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(keys))
    recipe, settings = migrate(Recipe.load(str(folder / "recipe.yaml"), {"calibrate": True}), folder)
    assert "calibrate" not in recipe.values
    assert (settings.task.scale.input_size, settings.task.stages.cutmix_views) == (None, True)
