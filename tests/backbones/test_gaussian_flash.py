import sys

import pytest
import torch
from transformers import AutoModel

from modeling_locality import convert
from tests.support.models import LOCAT, build, save, tiny
from tests.support.processes import ROOT, run

pytest.importorskip("triton")
PIXELS = torch.randn(1, 3, 16, 16)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["float32", "float16", "model"])
def test_the_interpreted_kernels_match_the_dense_formula(check):
    run(sys.executable, "-m", "tests.support.flash_checks", check, cwd=ROOT, env={"TRITON_INTERPRET": "1"})


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["forward", "query_gradients", "key_gradients"])
def test_each_kernel_compiles_without_spills_or_atomics(name, capability):
    from benchmarks.kernel_instructions import TILE_SHAPES, compile_kernel, resources

    for tile in TILE_SHAPES:
        compiled = compile_kernel(name, capability, tile)
        assert resources(compiled).spilled_bytes == 0
        assert "\tatom." not in compiled.asm["ptx"]
        assert "\tred." not in compiled.asm["ptx"]


def test_what_the_kernel_cannot_do_is_refused_by_name(tmp_path, monkeypatch):
    model = AutoModel.from_pretrained(save(tiny(**LOCAT), tmp_path), attn_implementation="gaussian_flash")
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        model(PIXELS)
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        convert(tiny(), use_gaussian_bias=True, attn_implementation="gaussian_flash")(PIXELS)
    with pytest.raises(ValueError, match="no attention dropout"):
        tiny(**LOCAT, attention_probs_dropout_prob=0.1, attn_implementation="gaussian_flash").train()(PIXELS)
    with pytest.raises(ValueError, match="Swin"):
        build("swin", attn_implementation="gaussian_flash")(PIXELS)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ValueError, match="needs Triton"):
        model(PIXELS)
    monkeypatch.undo()
    model.save_pretrained(tmp_path / "again")
    assert "gaussian_flash" not in (tmp_path / "again/config.json").read_text()
    assert not any("import triton" in path.read_text() for path in (tmp_path / "again").glob("*.py"))
