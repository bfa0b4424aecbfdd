import csv
import errno
import itertools
import os
import re
import shutil
import signal
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score
from transformers import TrainingArguments, pipeline

from modeling_locality import CutMixCollator, LocalityTrainer
from tests.support.files import class_folders, mask_folders, noise, read_json, write_images, write_parquet, write_recipe
from tests.support.models import assert_same_weights, save, tiny
from tests.support.processes import at_step, send

NOISY = ("--auto_augment", "rand", "--drop_path_rate", 0.3, "--hidden_dropout_prob", 0.1, "--use_gaussian_bias")


@pytest.fixture
def train(cli, tmp_path):
    recipe, data = write_recipe(tmp_path), class_folders(tmp_path / "data")

    def run(folder, *flags, status=0):
        return cli("train", recipe, "--data", data, "--output_dir", tmp_path / folder, *flags, status=status)

    return run


def test_a_finished_run_is_a_model_that_scores_and_predicts_the_same(train, cli, tmp_path):
    printed = train("run", "--num_train_epochs", 5, "--locality_images", 8, "--load_best_model_at_end")
    folder, results = tmp_path / "run", read_json(tmp_path / "run/all_results.json")
    assert (results["eval_accuracy"], results["eval_samples"]) == (1, 21) and 0 < results["eval_min_mad"] < 1
    assert "Locality during training" in (folder / "report/report.html").read_text() and "report.html" in printed
    assert len(read_json(folder / "locality_history.json")["evaluations"]) == 5
    assert (
        pipeline("image-classification", model=str(folder))(str(tmp_path / "data/test/red/0.png"))[0]["label"] == "red"
    )
    cli("evaluate", folder, "--data", tmp_path / "data", "--output_dir", tmp_path / "scored")
    assert read_json(tmp_path / "scored/results.json")["loss"] == pytest.approx(results["eval_loss"], abs=1e-6)
    cli("predict", folder, tmp_path / "data/test", "--output_dir", tmp_path / "labels", "--top_k", 2)
    rows = list(csv.DictReader((tmp_path / "labels/predictions.csv").read_text().splitlines()))
    assert len(rows) == 21 and [row["label"] for row in rows] == [row["file"].partition("/")[0] for row in rows]
    expected = pipeline("image-classification", model=str(folder), top_k=2)(
        str(tmp_path / "data/test" / rows[0]["file"])
    )
    assert [rows[0]["label"], rows[0]["label_2"]] == [each["label"] for each in expected]
    scores = [float(rows[0]["score"]), float(rows[0]["score_2"])]
    assert scores == pytest.approx([each["score"] for each in expected], abs=1e-5)
    cli("train", folder / "recipe.yaml", "--output_dir", tmp_path / "again")
    assert_same_weights(folder, tmp_path / "again")


def test_a_recipe_can_compile_the_model(train, tmp_path):
    flags = ("--use_gaussian_bias", "--max_steps", 2, "--optim", "sgd", "--locality_images", 2)
    train("eager", *flags)
    train("compiled", *flags, "--torch_compile", "--torch_compile_backend", "eager")
    assert_same_weights(tmp_path / "eager", tmp_path / "compiled", atol=1e-6)


def test_a_finished_or_different_run_is_never_overwritten_unasked(train, tmp_path):
    train("run")
    weights = tmp_path / "run/model.safetensors"
    written = weights.stat().st_mtime_ns
    assert "finished" in train("run", "--dataloader_num_workers", 2)
    assert "learning_rate: 0.01 -> 0.5" in train("run", "--learning_rate", 0.5, status=2)
    train("run", "--overwrite", "--crop_padding", -1, status=2)
    assert weights.stat().st_mtime_ns == written
    train("run", "--num_train_epochs", 1, "--overwrite")
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-6"]
    assert "holds other files" in train("data", "--overwrite", status=2)


def test_repeating_a_command_with_overwrite_resumes_it(train, tmp_path, monkeypatch):
    at_step(monkeypatch, 3, send(signal.SIGTERM))
    train("run", "--overwrite", status=143)
    at_step(monkeypatch, 1, lambda _: pytest.fail("it started again"))
    train("run", "--overwrite", "--save_strategy", "steps", "--save_steps", 5)
    assert (tmp_path / "run/checkpoint-10").exists()


@pytest.mark.parametrize("has_bf16_later", [True, False])
def test_resuming_in_another_precision_warns(train, monkeypatch, has_bf16_later):
    monkeypatch.setattr("modeling_locality.commands.recipes.arguments.has_fast_bf16", lambda _: True)
    at_step(monkeypatch, 3, send(signal.SIGTERM))
    assert "goes on in" not in train("run", "--bf16", "auto", status=143)
    monkeypatch.setattr("modeling_locality.commands.recipes.arguments.has_fast_bf16", lambda _: has_bf16_later)
    printed = train("run", "--bf16", "auto")
    assert "goes on in" not in printed if has_bf16_later else "trained in bfloat16 and goes on in float32" in printed


def test_the_users_own_recipe_file_is_not_replaced(train, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/recipe.yaml").write_text("# my notes")
    assert "recipe.yaml" in train("mine", status=2)


def test_predict_takes_every_photo_and_keeps_folders_apart(cli, tmp_path):
    write_images(tmp_path, "a/1.png", "a/test/1.png", "b/1.png")
    (tmp_path / "b/metadata.csv").write_text("file_name,width,height\n1.png,16,16")
    model = save(tiny(), tmp_path / "model")
    cli("predict", model, tmp_path / "a", tmp_path / "b", "--output_dir", tmp_path)
    rows = csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines())
    assert [row["file"] for row in rows] == ["a/1.png", "a/test/1.png", "b/1.png"]
    cli("analyze", model, "--data", tmp_path / "b", "--output_dir", tmp_path)
    assert str(tmp_path) not in re.sub("<pre>.*</pre>", "", (tmp_path / "report.html").read_text())


def test_a_folder_in_use_is_refused_at_once_and_a_dead_runs_lock_blocks_nothing(train, tmp_path):
    with FileLock(tmp_path / "run/.lock"):
        printed = train("run", status=2)
    assert "Another run" in printed and "Running on" not in printed
    (tmp_path / "run/.lock").touch()
    train("run")


@pytest.mark.parametrize(
    ("step", "number", "flags", "workers"),
    [
        (3, signal.SIGTERM, (), 0),
        (8, signal.SIGINT, ("--use_muon",), 2),
        (6, signal.SIGTERM, ("--dataloader_persistent_workers", "--dataloader_num_workers", 2), 2),
        (2, signal.SIGTERM, ("--gradient_accumulation_steps", 4, "--num_train_epochs", 3), 0),
        (8, signal.SIGTERM, ("--max_steps", 8), 0),
    ],
    ids=["mid-epoch", "muon-and-workers", "epoch-end", "accumulation", "last-step"],
)
def test_a_signal_saves_and_the_rerun_ends_bit_for_bit_the_same(
    train, tmp_path, monkeypatch, step, number, flags, workers
):
    train("whole", *NOISY, *flags)
    at_step(monkeypatch, step, send(number))
    assert f"saved step {step}" in train("broken", *NOISY, *flags, status=128 + number)
    assert not (tmp_path / "broken/all_results.json").exists()
    train("broken", *NOISY, *flags, "--dataloader_num_workers", workers)
    logs = (read_json(tmp_path / name / "trainer_state.json")["log_history"] for name in ("whole", "broken"))
    whole, broken = ([entry["eval_loss"] for entry in log if "eval_loss" in entry] for log in logs)
    assert whole == broken
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_trains_and_resumes_exactly(cli, tmp_path, monkeypatch, workers):
    for shard, split in enumerate(["train", "train", "test"]):
        columns = {
            "image": [noise(9 * shard + index) for index in range(7)],
            "label": [index % 2 for index in range(7)],
        }
        write_parquet(tmp_path / f"data/{split}-0000{shard}-of-00002.parquet", columns, {"label": ["a", "b"]})
    command = (
        "train",
        write_recipe(tmp_path),
        "--data",
        tmp_path / "data",
        "--streaming",
        "--dataloader_num_workers",
        workers,
    )
    assert "--max_steps" in cli(*command, status=2)
    command += ("--max_steps", 9, "--eval_steps", 9, "--locality_images", 4, "--output_dir")
    cli(*command, tmp_path / "whole")
    assert read_json(tmp_path / "whole/all_results.json")["eval_samples"] == 7
    at_step(monkeypatch, 5, send(signal.SIGTERM))
    cli(*command, tmp_path / "broken", status=143)
    cli(*command, tmp_path / "broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(train, tmp_path, monkeypatch):
    train("whole")
    at_step(monkeypatch, 9, send(signal.SIGTERM))
    train("broken", status=143)
    (tmp_path / "broken/checkpoint-9/optimizer.pt").unlink()
    assert "incomplete" in train("broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_changed_data_is_refused_on_resume(train, tmp_path, monkeypatch):
    at_step(monkeypatch, 2, send(signal.SIGTERM))
    train("run", status=143)
    (tmp_path / "data/train/red/0.png").unlink()
    assert "training images: 24 -> 23" in train("run", status=2)


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path, monkeypatch):
    at_step(monkeypatch, 8, lambda trainer: trainer.model.classifier.bias.data.fill_(torch.nan))
    printed = train("run", "--save_strategy", "steps", "--save_steps", 1, "--save_total_limit", 1, status=1)
    assert "NaN or infinite at step 8" in printed and "checkpoint-7" in printed
    (kept,) = (tmp_path / "run").glob("checkpoint-*")
    assert all(tensor.isfinite().all() for tensor in load_file(kept / "model.safetensors").values())


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "the disk is full"),
        (OSError(errno.EACCES, os.strerror(errno.EACCES)), "Permission denied"),
        (RuntimeError("CUDA out of memory"), "CUDA out of memory"),
    ],
)
def test_a_failed_save_gives_its_own_reason(train, monkeypatch, error, reason):
    monkeypatch.setattr(torch, "save", Mock(side_effect=error))
    printed = train("run", status=1)
    assert reason in printed and ("disk is full" in printed) == (reason == "the disk is full")


@pytest.mark.parametrize("fault", ["full disk", "stray report", "bug"])
def test_the_model_is_kept_whatever_fails_after_training(train, tmp_path, monkeypatch, fault):
    flags = ("--save_strategy", "no")
    train("whole", *flags)
    stray = tmp_path / "run/report/report.html"
    with monkeypatch.context() as patch:
        if fault == "stray report":
            at_step(patch, 2, lambda _: (stray.parent.mkdir(), stray.write_text("mine")))
            assert "The trained model is saved" in train("run", *flags, status=2)
            assert stray.read_text() == "mine"
            stray.unlink()
        elif fault == "full disk":
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            patch.setattr("modeling_locality.reports.run_report.write_reviews", Mock(side_effect=full))
            assert "The trained model is saved" in train("run", *flags, status=1)
        else:
            patch.setattr("modeling_locality.commands.run_results._final_scores", Mock(side_effect=ZeroDivisionError))
            with pytest.raises(ZeroDivisionError):
                train("run", *flags)
    assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert "holds a different run" in train("run", *flags, "--learning_rate", 0.5, status=2)
    train("run", *flags)
    assert "<html" in stray.read_text()


def test_the_console_has_no_raw_logs_and_the_time_left_counts_from_the_resume(train, monkeypatch):
    at_step(monkeypatch, 8, send(signal.SIGTERM))
    first = train("run", "--logging_steps", 1, status=143)
    clock = itertools.count(step=10)  # each line is ten seconds after the last
    monkeypatch.setattr("modeling_locality.training.progress.time", Mock(monotonic=lambda: next(clock)))
    second = train("run", "--logging_steps", 1)
    assert "{'" not in first + second and "Step 6/12, evaluation: loss" in first
    assert re.search(r"Step 9/12: loss \d\.\d+, 00:30 left", second)


def test_a_terminal_gets_a_bar_that_starts_at_the_resumed_step(train, monkeypatch):
    at_step(monkeypatch, 8, send(signal.SIGTERM))
    train("run", status=143)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    printed = train("run", "--logging_steps", 1, "--disable_tqdm", "no")
    assert "| 8/12" in printed and "| 0/12" not in printed and re.search(r"12/12 \[.*loss \d", printed)


def test_a_run_resumes_as_it_started_when_its_recipe_gains_auto_keys(train, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_locality.commands.recipes.arguments.has_fast_bf16", lambda _: True)
    train("whole")
    at_step(monkeypatch, 3, send(signal.SIGTERM))
    train("run", status=143)
    train("run", "--bf16", "auto", "--tf32", "auto", "--dataloader_num_workers", "auto")
    assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_a_failed_write_keeps_the_last_good_checkpoint_and_the_rerun_finishes(train, tmp_path, monkeypatch):
    import resource

    train("whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Past this size the kernel refuses writes, as it does on a full disk.
    at_step(monkeypatch, 7, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1])))
    try:
        printed = train("full", "--save_total_limit", 1, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk is full" not in printed and "checkpoint-6" in printed and not (tmp_path / "full/.saving").exists()
    train("full")
    assert_same_weights(tmp_path / "whole", tmp_path / "full")


@pytest.mark.parametrize("model_flags", [(), ("--use_gaussian_bias",)])
def test_eager_attention_trains_alike_and_is_not_saved(train, tmp_path, monkeypatch, model_flags):
    seen = []
    at_step(monkeypatch, 1, lambda trainer: seen.append(trainer.model.config._attn_implementation))
    train("eager", *model_flags, "--attn_implementation", "eager")
    train("sdpa", *model_flags)
    assert seen == ["eager"]
    assert read_json(tmp_path / "eager/config.json") == read_json(tmp_path / "sdpa/config.json")
    eager, sdpa = (read_json(tmp_path / name / "all_results.json")["train_loss"] for name in ("eager", "sdpa"))
    assert eager == pytest.approx(sdpa, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--poling", "prr"), "Did you mean 'pooling'"),
        (("--num_attention_heads", 3), "multiple of"),
        (("--per_device_train_batch_size", 0), "at least 1"),
        (("--trainable", "head"), "Give `--model`"),
        (("--attn_implementation", "flash"), "one of sdpa, eager"),
        (("--model", "./no/such/folder"), "no model folder"),
        (("--data", "demo:cats"), "demo:digits"),
        (("--bf16", "maybe"), "true, false or auto"),
        (("--load_best_model_at_end", "--save_strategy", "steps"), "Invalid training arguments"),
        (("--report_to", "nowhere"), "nowhere"),
        (("--dataloader_num_workers", "many"), "a whole number or auto"),
    ],
)
def test_mistakes_exit_with_one_message(train, flags, message):
    assert message in train("run", *flags, status=2)


def test_a_segmenter_trains_and_its_score_is_scikit_learns_on_its_predicted_masks(cli, tmp_path):
    data, folder = mask_folders(tmp_path / "data"), tmp_path / "run"
    source = save(tiny(), tmp_path / "source")
    options = (
        "--crop_size",
        16,
        "--max_steps",
        30,
        "--learning_rate",
        3e-3,
        "--bf16",
        "no",
        "--class_names",
        "dark,bright,red",
    )
    cli("train", "segmentation/finetune", "--model", source, "--data", data, "--output_dir", folder, *options)
    results = read_json(folder / "all_results.json")
    cli("predict", folder, data / "images/val", "--output_dir", tmp_path / "predicted")
    truth, predicted = (
        np.concatenate([np.array(Image.open(masks / f"{index}.png")).ravel() for index in range(5)])
        for masks in (data / "masks/val", tmp_path / "predicted/masks")
    )
    expected = jaccard_score(truth[truth != 255], predicted[truth != 255], average=None)
    assert results["eval_per_class_iou"] == pytest.approx(expected.tolist()) and results["eval_mean_iou"] > 0.7
    assert Image.open(tmp_path / "predicted/overlays/1.jpg").size == (23, 19)
    cli("evaluate", folder, "--data", data, "--output_dir", tmp_path)
    scored = read_json(tmp_path / "results.json")
    assert scored["mean_iou"] == results["eval_mean_iou"] and scored["num_pixels"] == (truth != 255).sum()
    assert scored["mask_format"]["ignored"] == [255] and scored["class_names"] == ["dark", "bright", "red"]
    assert "could overwrite" in cli("predict", folder, data / "images", "--output_dir", data, status=2)
    shutil.copy(data / "masks/val/0.png", data / "images/val/0.png")
    cli("predict", folder, data / "images/val", "--output_dir", tmp_path / "predicted")
    assert (tmp_path / "predicted/masks/0.png.png").exists()


@pytest.mark.parametrize(("recipe", "trained"), [("probe", ()), ("retrofit", ("gaussian",))])
def test_frozen_recipes_leave_the_backbone_alone(cli, tmp_path, recipe, trained):
    source = save(tiny(), tmp_path / "source")
    options = ("--crop_size", 16, "--max_steps", 3, "--locality_images", 0, "--output_dir", tmp_path / "run")
    cli("train", f"segmentation/{recipe}", "--model", source, "--data", mask_folders(tmp_path / "data"), *options)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "run"))
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items() if name.startswith("vit."))
    gates = [tensor for name, tensor in after.items() if name.endswith(".gate")]
    assert len(gates) == 2 * len(trained) and all(gate.all() for gate in gates)


@pytest.mark.parametrize("recipe", ["probe", "retrofit"])
def test_a_frozen_backbone_drops_nothing_and_keeps_its_rates(cli, tmp_path, recipe):
    model, data = tiny(), mask_folders(tmp_path / "data")
    flags = ("--model", save(model, tmp_path / "source"), "--data", data, "--crop_size", 16, "--max_steps", 3)
    command = ("train", f"segmentation/{recipe}", *flags, "--locality_images", 0, "--output_dir")
    rates = ("--drop_path_rate", 0.9, "--hidden_dropout_prob", 0.5, "--attention_probs_dropout_prob", 0.5)
    cli(*command, tmp_path / "plain")
    cli(*command, tmp_path / "dropping", *rates)
    assert_same_weights(tmp_path / "plain", tmp_path / "dropping")
    assert read_json(tmp_path / "dropping/config.json")["drop_path_rate"] == 0.9


def test_fine_tuning_keeps_the_head_only_for_the_same_classes(train, cli, tmp_path):
    train("first")
    still = ("--max_steps", 1, "--learning_rate", 0, "--head_learning_rate", 0, "--locality_images", 0)
    command = ("train", "classification/finetune", "--model", tmp_path / "first", "--data", tmp_path / "data", *still)
    cli(*command, "--output_dir", tmp_path / "same")
    assert_same_weights(tmp_path / "first", tmp_path / "same")
    assert "Replaced the source's head" in cli(
        *command, "--class_names", "red,green,blue", "--output_dir", tmp_path / "other"
    )


# The loss falls as this run goes on, so its first checkpoint is the best.
KEEPS_THE_FIRST = ("--load_best_model_at_end", "--metric_for_best_model", "loss", "--greater_is_better")


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_run_that_moved_keeps_its_best_checkpoint(train, tmp_path, monkeypatch, relocate):
    flags = (*KEEPS_THE_FIRST, "--num_train_epochs", 4, "--save_total_limit", 1)
    train("whole", *flags)
    at_step(monkeypatch, 14, send(signal.SIGTERM))
    train("run", *flags, status=143)
    relocate(tmp_path / "run", tmp_path / "moved")
    train("moved", *flags)
    assert [path.name for path in (tmp_path / "moved").glob("checkpoint-*")] == ["checkpoint-6"]
    assert_same_weights(tmp_path / "moved", tmp_path / "whole/checkpoint-6")


def test_the_best_checkpoint_is_reported_under_its_own_step(train, tmp_path, blank_plots):
    train("last", "--locality_images", 4)
    train("best", "--locality_images", 4, *KEEPS_THE_FIRST)
    last, best = (read_json(tmp_path / name / "locality_history.json") for name in ("last", "best"))
    results = read_json(tmp_path / "best/all_results.json")
    assert last == best and (results["step"], results["epoch"]) == (6, 1)
    assert results["eval_min_mad"] == best["evaluations"][0]["min_mad"] != best["evaluations"][1]["min_mad"]


def test_an_edited_recipe_resumes_and_stays_as_edited(train, cli, tmp_path, monkeypatch):
    at_step(monkeypatch, 3, send(signal.SIGTERM))
    train("run", status=143)
    recipe = tmp_path / "run/recipe.yaml"
    recipe.write_text(f"{recipe.read_text()}logging_steps: 2  # my note\n")
    cli("train", recipe)
    assert "my note" in recipe.read_text()


def test_rotation_spares_checkpoints_that_are_not_ours(tmp_path):
    (tmp_path / "checkpoint-0").mkdir()
    (tmp_path / "checkpoint-0/model.safetensors").write_text("mine")
    saving = {"save_steps": 1, "save_total_limit": 1, "eval_strategy": "steps", "eval_steps": 1}
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=3, load_best_model_at_end=True, **saving)
    rows = [{"image": noise(), "label": 0}]
    LocalityTrainer(tiny(), args, CutMixCollator(3), rows, rows).train()
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2 and (tmp_path / "checkpoint-0/model.safetensors").exists()


def test_a_best_score_between_two_saves_gets_its_checkpoint(train, tmp_path):
    train("run", *KEEPS_THE_FIRST, "--eval_steps", 3, "--save_steps", 6)
    step = read_json(tmp_path / "run/all_results.json")["step"]
    assert step == 3
    assert_same_weights(tmp_path / "run", tmp_path / "run/checkpoint-3")
