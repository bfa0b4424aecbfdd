"""Each private name that a `compat.py` leans on. A failure here says which one another library has changed."""

import ast
import inspect
import multiprocessing.spawn
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, ViTConfig

from modeling_locality.backbones.compat import optional_file, using_attention
from modeling_locality.core.compat import cpu_computes_bfloat16
from modeling_locality.training.compat import stop_workers
from modeling_locality.transforms import compat as torchvision_compat
from tests.support.processes import ROOT


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("save_model", ["output_dir", "_internal_call"]),
        ("_load_from_checkpoint", ["resume_from_checkpoint", "model"]),
        ("_save_checkpoint", ["model", "trial"]),
        ("_get_output_dir", ["trial"]),
        ("_push_from_checkpoint", ["checkpoint_folder"]),
        ("_save_rng_state", ["output_dir"]),
        ("_load_best_model", []),
        ("_finalize_training", ["trial"]),
        ("_run_epoch", ["model", "epoch", "train_dataloader"]),
        ("_maybe_log_save_evaluate", ["tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval"]),
    ],
)
def test_the_trainers_methods(name, parameters):
    assert list(inspect.signature(getattr(Trainer, name)).parameters)[1 : 1 + len(parameters)] == parameters
    assert f"self.{name}(" in inspect.getsource(Trainer)


def test_the_trainers_running_loss():
    assert "self._tr_loss" in inspect.getsource(Trainer._run_epoch)


def test_how_the_trainer_skips_batches():
    name = "get_resumed_dataloader" if hasattr(Trainer, "get_resumed_dataloader") else "skip_first_batches"
    assert f"{name}(train_dataloader, " in inspect.getsource(Trainer._run_epoch)


def test_a_loaders_workers_stop():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert loader._iterator is iterator
    stop_workers(loader, iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)


def test_torchvisions_tables():
    assert len(torchvision_compat.auto_augment_policies("cifar10")) == 25
    assert len(torchvision_compat.rand_augment_operations()) == 14
    assert torchvision_compat.magnitude_of("rand", "Rotate", 9, (8, 8)) == (pytest.approx(9), True)
    black = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    assert torchvision_compat.apply_named_operation(black, "Invert", 0).unique().tolist() == [255]


def test_the_attention_switch():
    config = ViTConfig(attn_implementation="eager")
    with using_attention(config, "sdpa"):
        assert config._attn_implementation == "sdpa"
    assert config._attn_implementation == "eager"


def test_optional_files(tmp_path):
    (tmp_path / "there").touch()
    assert str(optional_file(str(tmp_path), "there")) == str(tmp_path / "there")
    assert optional_file(str(tmp_path), "absent") is None


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's list of the processor's features")
def test_the_processors_bfloat16():
    assert cpu_computes_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


def test_how_python_marks_a_worker_that_imports_the_script():
    assert "process.current_process()._inheriting = True" in inspect.getsource(multiprocessing.spawn)


def test_no_other_file_reads_another_objects_private_name():
    # Those of a named tuple are public, IPython documents `_repr_png_`, and transformers documents the last.
    allowed = {"_replace", "_fields", "_asdict", "_make", "_repr_png_", "_attn_implementation"}
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.attr}"
        for path in (ROOT / "modeling_locality").rglob("*.py")
        if path.name != "compat.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if node.attr not in allowed and ast.unparse(node.value) not in ("self", "super()")
    ]
    assert found == []
