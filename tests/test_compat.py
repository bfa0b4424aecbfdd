"""The behaviour for which a `compat.py` needs a private name. The Trainer's is tested by the runs in `training/`."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import close_session, get_session, httpx
from torch.utils.data import DataLoader
from transformers import ViTConfig

from modeling_locality.backbones.compat import optional_file, using_attention
from modeling_locality.core.compat import cpu_computes_bfloat16, hook_hub_requests
from modeling_locality.training.compat import stop_workers
from modeling_locality.transforms import compat as torchvision_compat
from tests.support.processes import ROOT, run

SPAWNING_SCRIPT = """
import multiprocessing
from modeling_locality.training.compat import is_worker_importing_script

print(f"importing={is_worker_importing_script()}", flush=True)
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process().start()
"""


@pytest.mark.slow
def test_a_worker_knows_while_it_imports_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNING_SCRIPT)
    assert re.findall(r"importing=(\w+)", run(sys.executable, "script.py", cwd=tmp_path)) == ["False", "True"]


def test_a_hook_outlasts_the_hubs_session(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY", httpx.Client)
    seen = []
    hook = seen.append
    for path in ("/first", "/second"):
        hook_hub_requests(hook)
        get_session().get(hub.url + path)
        close_session()
    get_session().get(hub.url + "/third")
    close_session()
    assert [request.url.path for request in seen] == ["/first", "/second", "/third"]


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


def test_no_other_file_reads_another_objects_private_name():
    # Those of a named tuple are public, IPython documents `_repr_png_`, and transformers documents the last.
    allowed = {"_replace", "_fields", "_asdict", "_make", "_repr_png_", "_attn_implementation"}
    allowed.add("_load_image_processor")  # a class method calls it on the model that it has made
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.attr}"
        for path in (ROOT / "modeling_locality").rglob("*.py")
        if path.name != "compat.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if node.attr not in allowed and ast.unparse(node.value) not in ("self", "super()")
    ]
    assert found == []
