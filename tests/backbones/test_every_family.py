"""What every family in the registry must do. A new one needs an entry in `tests/support/families.py`."""

import json

import pytest
import timm
import torch

from modeling_locality import UserError, analyze, convert, evaluate
from modeling_locality.backbones.loading import load_pretrained
from modeling_locality.backbones.registry import FAMILIES, find_family
from tests.support.families import EXAMPLES, TIMM
from tests.support.files import class_folders, noise, read_json
from tests.support.models import save, scramble


@pytest.fixture(params=[family.name for family in FAMILIES])
def name(request):
    return request.param


@pytest.fixture
def folder(name, tmp_path):
    model = scramble(EXAMPLES[name].make())
    if hasattr(model, "save_pretrained"):
        return save(model, tmp_path / "model")
    timm.models._hub.save_for_hf(model, tmp_path / "model", model_args=TIMM, safe_serialization=True)
    if name == "LocAt":
        config = read_json(tmp_path / "model/config.json") | {"architecture": "locatvit_tiny"}
        (tmp_path / "model/config.json").write_text(json.dumps(config))
    return tmp_path / "model"


def test_it_loads_as_its_own_family_with_its_preprocessing(name, folder):
    pretrained = load_pretrained(folder)
    assert find_family(pretrained.model).name == ("locality ViT" if name == "LocAt" else name)
    assert pretrained.stored_processor(noise(size=(30, 41))).pixel_values[0].shape == (3, 16, 16)


def test_every_block_is_observed_and_no_hook_stays(name, folder):
    model = load_pretrained(folder).model
    result = analyze(model, torch.randn(2, 3, 16, 16)).to_dict()
    assert len(result["mad"]) == 2 and result["num_prefix_tokens"] == EXAMPLES[name].num_prefix
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(UserError, match="cannot run on 3x1x16"):
        analyze(model, torch.randn(2, 3, 1, 16))


def test_its_frozen_features_are_scored(folder, tmp_path):
    scores = evaluate(folder, class_folders(tmp_path / "data", train=9, test=6), protocol="linear")
    assert scores["samples"] == 6 and scores["accuracy"] > 1 / 3


def test_its_converted_copy_attends_alike_or_it_is_refused_by_name(name, folder):
    if not EXAMPLES[name].converts:
        with pytest.raises(UserError, match=f"Cannot convert a {name}"):
            convert(folder)
        return
    pixels = torch.randn(2, 3, 16, 16)
    source, copy = (analyze(model, pixels).summary for model in (folder, convert(folder, use_gaussian_bias=True)))
    for key in ("mad", "median_patch_norm"):
        torch.testing.assert_close(copy[key], source[key], atol=1e-5, rtol=1e-5)
