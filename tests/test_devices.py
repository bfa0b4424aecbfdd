"""Choosing a device, and training on several GPUs as far as a CPU can show it. `tests/gpu` has the rest."""

import copy
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import modeling_locality as ml
from modeling_locality.commands.recipes import arguments
from modeling_locality.commands.recipes.recipe import Recipe
from modeling_locality.core import devices
from modeling_locality.core.errors import RunError
from tests.support.devices import replicate
from tests.support.files import class_folders, write_recipe
from tests.support.models import SEGMENTER, save, tiny
from tests.support.processes import ROOT, run


def test_replicas_equal_the_model_over_three_steps():
    model = tiny(SEGMENTER, num_hidden_layers=4, segmentation_head="multiscale", use_gaussian_bias=True)
    twin = copy.deepcopy(model)
    for _ in range(3):
        pixels, masks = torch.randn(4, 3, 16, 16), torch.randint(3, (4, 16, 16))
        halves = [replicate(model)(*half).loss for half in zip(pixels.chunk(2), masks.chunk(2), strict=True)]
        (sum(halves) / 2).backward()
        twin(pixels, masks).loss.backward()
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), 0.1).step()
            each.zero_grad()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_replicas_get_autocast_in_their_own_threads(tmp_path, monkeypatch):
    def in_threads(self, replicas, inputs, kwargs):
        outputs = []
        for replica, given in zip(replicas, inputs, strict=True):
            thread = threading.Thread(target=lambda call=replica, given=given: outputs.append(call(*given)))
            thread.start()
            thread.join()
        return outputs

    monkeypatch.setattr(nn.DataParallel, "parallel_apply", in_threads)
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    trainer = ml.LocalityTrainer(tiny(), TrainingArguments(tmp_path, use_cpu=True, bf16=True), ml.CutMixCollator(3))
    seen = []
    monkeypatch.setattr(Trainer, "compute_loss", lambda self, model, *args: seen.append(model))
    trainer.compute_loss(nn.DataParallel(trainer.model), {})
    [wrapped] = seen
    outputs = wrapped.parallel_apply([replicate(trainer.model)] * 2, [(torch.randn(1, 3, 16, 16),)] * 2, [{}] * 2)
    assert [output.logits.dtype for output in outputs] == [torch.bfloat16] * 2
    assert trainer.accelerator.unwrap_model(wrapped) is trainer.model


@pytest.mark.parametrize("name", ["cifar100/locat", "segmentation/ade20k", "segmentation/finetune", "imagenet/tiny"])
def test_gpu_recipes_use_workers_bfloat16_and_tf32(monkeypatch, name):
    for function, answer in (("has_fast_bf16", True), ("is_torch_tf32_available", True), ("usable_cores", 16)):
        monkeypatch.setattr(arguments, function, lambda *_, answer=answer: answer)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda: "fork")
    recipe = Recipe.load(name)
    values = arguments.resolve_auto(recipe.values, torch.device("cuda"))
    assert (values["bf16"], values["tf32"], values["dataloader_num_workers"]) == (True, True, 8)


@pytest.mark.parametrize(
    ("start_method", "is_command", "workers"),
    [("fork", False, 8), ("spawn", True, 8), ("spawn", False, 0), ("forkserver", False, 0)],
)
def test_automatic_workers_never_import_a_users_script(monkeypatch, caplog, start_method, is_command, workers):
    modules = {"__main__": SimpleNamespace(__file__="script.py")} | ({"locality_command": None} if is_command else {})
    monkeypatch.setattr(arguments, "sys", SimpleNamespace(modules=modules))
    monkeypatch.setattr("multiprocessing.get_start_method", lambda: start_method)
    monkeypatch.setattr(arguments, "usable_cores", lambda: 16)
    fields = arguments.resolve_auto({"dataloader_num_workers": "auto"}, torch.device("cuda"))
    assert fields["dataloader_num_workers"] == workers
    assert ("__main__" in caplog.text) == (workers == 0)


@pytest.mark.slow
def test_a_script_without_a_guard_is_told_so_by_its_worker(tmp_path):
    keys = "max_steps=1, dataloader_num_workers=1, dataloader_multiprocessing_context='spawn', max_train_samples=4"
    (tmp_path / "script.py").write_text(f"import modeling_locality as ml\nml.train('quickstart', {keys})")
    printed = run(sys.executable, "script.py", cwd=tmp_path, status=1)
    assert "A worker process has imported your script" in printed
    assert "Another run" not in printed


@pytest.mark.slow
def test_many_cached_rows_reach_workers_that_are_not_forked(tmp_path):
    from modeling_locality.data.loading import load_labelled
    from modeling_locality.data.options import DataOptions

    rows = load_labelled(DataOptions(data="demo:digits")).rows["train"]
    rows.fill_cache()
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "forkserver"}
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=2, **workers)
    assert (
        len(rows) > 1000 and ml.LocalityTrainer(tiny(num_labels=10), args, ml.CutMixCollator(10), rows).train()[0] == 2
    )


def test_every_job_says_once_where_it_runs(cli, tmp_path, blank_plots):
    model, data = save(tiny(id2label=dict(enumerate(["blue", "green", "red"]))), tmp_path / "m"), tmp_path / "data"
    class_folders(data, 3, 3)
    for index, command in enumerate(
        [
            ("train", write_recipe(tmp_path), "--data", data, "--max_steps", 1, "--locality_images", 2),
            ("analyze", model, model),
            ("convert", model, "--test_time_registers", "--data", data),
            ("evaluate", model, model, "--data", data, "--bf16"),
            ("predict", model, data),
        ]
    ):
        (line,) = [
            line for line in cli(*command, "--output_dir", tmp_path / str(index)).splitlines() if "Running" in line
        ]
        assert line.endswith("in bfloat16." if "--bf16" in command else "in float32.")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
@pytest.mark.parametrize("hidden", [False, True])
def test_a_gpu_that_torch_cannot_use_gets_a_warning(monkeypatch, caplog, hidden):
    monkeypatch.setattr(devices.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    with caplog.at_level(logging.WARNING):
        devices.announce_device(devices.choose_device(), "float32")
    assert ("has a GPU that cannot be used" in caplog.text) != hidden


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_stops_without_a_gpu():
    assert "no CUDA GPU" in run(sys.executable, "-m", "benchmarks.gpu_check", cwd=ROOT, status=1)


@pytest.mark.parametrize("save_steps", [3, 100])
def test_a_nan_is_never_saved_although_a_gpu_is_checked_only_every_tenth_step(tmp_path, monkeypatch, save_steps):
    monkeypatch.setattr("modeling_locality.training.stopping.steps_between_checks", lambda device: 10)
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=25, save_steps=save_steps)
    rows = [{"pixel_values": torch.full((3, 16, 16), torch.nan), "label": 0}] * 200
    with pytest.raises(RunError, match=f"NaN or infinite at step {min(save_steps, 10)}"):
        ml.LocalityTrainer(tiny(), args, ml.CutMixCollator(3), rows).train()
    assert not list(tmp_path.glob("checkpoint-*"))
