"""GPUs and Apple's MPS, as far as a CPU can imitate them. `tests/gpu` has the rest."""

import copy
import logging
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

import modeling_locality as ml
from modeling_locality.commands.recipes import arguments
from modeling_locality.commands.recipes.recipe import Recipe
from modeling_locality.core import devices
from modeling_locality.extensions import attention, segmentation
from modeling_locality.training.stopping import SafeStop
from modeling_locality.training.time_budget import TimeBudget
from tests.support.devices import LikeMps, replicate, take_the_gpu_path
from tests.support.files import class_folders, mask_folders, noise, write_recipe
from tests.support.models import LOCAT, SEGMENTER, save, tiny
from tests.support.processes import ROOT, run


def gradients(model, **batch):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = model(**batch).loss
    return loss, torch.autograd.grad(loss, trained, materialize_grads=True)


def saved_bytes(model, **batch):
    sizes = {}

    def count(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        outputs = model(**batch)
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    assert outputs.loss.requires_grad
    return sum(size for address, size in sizes.items() if address not in weights)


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


@pytest.mark.parametrize("at_once", [1, 2**26])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_gpu_path_has_the_cpus_gradients(monkeypatch, at_once, frozen):
    model = tiny(**LOCAT, num_register_tokens=2).double()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or "gaussian" in name)
    batch = {"pixel_values": torch.randn(3, 3, 24, 36).double(), "labels": torch.tensor([0, 1, 2])}
    expected = gradients(model, **batch)
    take_the_gpu_path(monkeypatch)
    monkeypatch.setattr(attention, "MASK_VALUES_AT_ONCE", at_once)
    torch.testing.assert_close(gradients(model, **batch), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_gpu_path_saves_little_more_than_a_plain_model(monkeypatch, bf16):
    take_the_gpu_path(monkeypatch)
    sizes = {"image_size": 128, "hidden_size": 128, "intermediate_size": 512}  # 32x32 patches, and heads 64 wide
    batch = {"pixel_values": torch.randn(2, 3, 128, 128), "labels": torch.tensor([0, 1])}
    with torch.autocast("cpu", enabled=bf16):
        plain, biased = (saved_bytes(tiny(**sizes, **options).train(), **batch) for options in ({}, LOCAT))
    print(f"{biased / plain:.3f}")
    assert biased <= 1.2 * plain


def test_the_loss_alone_is_the_same_without_keeping_full_size_logits(monkeypatch):
    model = tiny(SEGMENTER, num_labels=150).double()
    masks = torch.randint(150, (3, 30, 22))
    masks[0], masks[1, :9] = 255, -100
    batch = {"pixel_values": torch.randn(3, 3, 30, 22).double(), "labels": masks}
    monkeypatch.setattr(segmentation, "LOGITS_AT_ONCE", 1)
    torch.testing.assert_close(gradients(model, loss_only=True, **batch), gradients(model, **batch))
    logits = masks.numel() * 150 * 8
    assert saved_bytes(model, loss_only=True, **batch) < logits / 2 < saved_bytes(model, **batch)


def test_the_imitation_of_mps_refuses():
    weight, plain = nn.Parameter(torch.ones(1, 1, 2, 2)), torch.ones(1, 1, 2, 2)
    with LikeMps():
        weight.cpu().double()
        with pytest.raises(AssertionError, match="float64"):
            (weight + 1).double()
        with pytest.raises(AssertionError, match="mask alone"):
            nn.functional.scaled_dot_product_attention(plain, plain, plain, weight)


def test_a_retrofit_trains_scores_and_is_analysed_on_mps(tmp_path, monkeypatch, blank_plots):
    take_the_gpu_path(monkeypatch)
    data, keys = mask_folders(tmp_path / "data"), {"max_steps": 2, "bf16": False, "crop_size": 16}
    source = save(tiny(), tmp_path / "source")
    with LikeMps():
        folder = ml.train("segmentation/retrofit", model=source, data=data, output_dir=tmp_path / "run", **keys).folder
        scores = [ml.evaluate(folder, data, **how) for how in ({}, {"tile_size": 12}, {"protocol": "hummingbird"})]
        assert ml.analyze(folder, data).gaussians and all(0 < each["mean_iou"] <= 1 for each in scores)


def test_a_gpu_is_not_waited_for_at_every_step(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr("modeling_locality.training.stopping.steps_between_checks", lambda device: 10)
    monkeypatch.setattr(SafeStop, "stop_if_needed", lambda self, args, state: checked.append(state.global_step))
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=25, save_steps=15, per_device_train_batch_size=1)
    ml.LocalityTrainer(tiny(), args, ml.CutMixCollator(3), [{"image": noise(), "label": 0}] * 30).train()
    assert set(checked) == {10, 15, 20, 25}


@pytest.mark.parametrize("name", ["cifar100/locat", "segmentation/ade20k", "segmentation/finetune", "imagenet/tiny"])
def test_gpu_recipes_use_workers_bfloat16_and_tf32(monkeypatch, name):
    for function, answer in (("has_fast_bf16", True), ("is_torch_tf32_available", True), ("usable_cores", 16)):
        monkeypatch.setattr(arguments, function, lambda *_, answer=answer: answer)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda: "fork")
    recipe = Recipe.load(name)
    values = arguments.resolve_auto(recipe.values, torch.device("cuda"))
    assert (values["bf16"], values["tf32"], values["dataloader_num_workers"]) == (True, True, 8)


@pytest.mark.parametrize(("world_size", "expected"), [(1, 0), (2, 3)])
def test_a_time_budget_does_not_wait_for_a_gpu_at_every_step(monkeypatch, world_size, expected):
    waits = []
    args = Mock(world_size=world_size, device=torch.device("meta"), max_steps=10**9, logging_steps=5)
    state = TrainerState()
    budget = TimeBudget(10, time.monotonic())
    budget.on_train_begin(
        Mock(world_size=1, max_steps=10**9, logging_steps=5, eval_steps=5, save_steps=5),
        state,
        None,
        train_dataloader=None,
    )
    monkeypatch.setattr(
        "modeling_locality.training.parallel.torch.tensor", lambda value, device: waits.append(value) or value
    )
    monkeypatch.setattr("modeling_locality.training.parallel.dist.all_reduce", Mock())
    for step in range(25):
        state.global_step = step
        budget.on_optimizer_step(args, state, TrainerControl())
    assert len(waits) == expected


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


@pytest.mark.parametrize(
    ("hardware", "fused_in"),
    [((), [torch.float32, torch.bfloat16]), (("avx512_bf16",), []), (("avx512_bf16", "amx_bf16"), [torch.bfloat16])],
)
def test_bfloat16_on_a_cpu_takes_the_faster_attention(monkeypatch, hardware, fused_in):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(hardware, True), raising=False)
    monkeypatch.setattr("modeling_locality.extensions.attention.SCORES_AT_ONCE", 3 * 17**2)
    seen, fused = [], nn.functional.scaled_dot_product_attention

    def spy(query, *args, **kwargs):
        seen.append(query.dtype)
        return fused(query, *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", spy)
    model, pixels = tiny(num_hidden_layers=1), torch.randn(2, 3, 16, 16)
    exact = model(pixels, output_attentions=True).logits
    with torch.autocast("cpu"):
        trained = model(pixels).logits
        with torch.no_grad():
            torch.testing.assert_close(model(pixels).logits, trained, atol=0.05, rtol=0.05)
    torch.testing.assert_close(trained.float(), exact, atol=0.05, rtol=0.05)
    assert seen == fused_in


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_stops_without_a_gpu():
    assert "no CUDA GPU" in run(sys.executable, "-m", "benchmarks.gpu_check", cwd=ROOT, status=1)
