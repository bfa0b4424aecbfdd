"""What every family in the registry must do. A new one needs an entry in `tests/support/families.py`."""

import json

import pytest
import timm
import torch

from modeling_locality import UserError, analyze, attention_maps, convert, evaluate, extract_features
from modeling_locality.backbones.loading import load_pretrained
from modeling_locality.backbones.registry import FAMILIES, find_family
from tests.support.families import EXAMPLES, TIMM
from tests.support.files import class_folders, mask_folders, noise, read_json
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


def test_every_block_is_analysed_and_no_hook_stays(name, folder):
    model = load_pretrained(folder).model
    result = analyze(model, torch.randn(2, 3, 16, 16)).to_dict()
    assert len(result["mad"]) == 2
    assert result["num_prefix_tokens"] == EXAMPLES[name].num_prefix
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(UserError, match="cannot run on 3x1x16"):
        analyze(model, torch.randn(2, 3, 1, 16))


def test_its_frozen_features_are_scored(folder, tmp_path):
    scores = evaluate(folder, class_folders(tmp_path / "data", train=9, test=6), protocol="linear")
    assert scores["samples"] == 6
    assert scores["accuracy"] > 1 / 3


def test_its_converted_copy_attends_alike_or_it_is_refused_by_name(name, folder):
    if not EXAMPLES[name].converts:
        with pytest.raises(UserError, match=f"Cannot convert a {name}"):
            convert(folder)
        return
    pixels = torch.randn(2, 3, 16, 16)
    source, copy = (analyze(model, pixels).summary for model in (folder, convert(folder, use_gaussian_bias=True)))
    for key in ("mad", "median_patch_norm"):
        torch.testing.assert_close(copy[key], source[key], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("built_for", [17, 19])
@torch.no_grad()
def test_a_timm_model_whose_patches_do_not_divide_its_size(built_for, tmp_path):
    """timm's `vit_so400m_patch14_siglip_384` is such a model: its patches cover 378 of 384 pixels."""
    model = scramble(timm.create_model("vit_so400m_patch14_siglip_384", **TIMM | {"img_size": built_for}))
    pixels = torch.randn(2, 3, built_for, built_for)
    expected = model.forward_features(pixels).unflatten(1, (4, 4))
    for side in (built_for, 16):
        torch.testing.assert_close(extract_features(model, pixels[..., :side, :side]).patches, expected)
        assert analyze(model, [noise()], image_size=side).to_dict()["grid"] == [4, 4]
    for size in (None, built_for, 16):
        assert attention_maps(model, [noise(size=(30, 41))], input_size=size).maps.shape == (1, 2, 4, 4)
    assert analyze(model, [noise()]).to_dict()["grid"] == [4, 4]
    assert evaluate(model, mask_folders(tmp_path / "masks"), protocol="hummingbird")["mean_iou"] > 0
    assert evaluate(model, class_folders(tmp_path / "classes"), protocol="knn")["accuracy"] > 0
    torch.testing.assert_close(convert(model)(pixels).pooler_output, model(pixels), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=f"exactly {built_for}x{built_for}"):
        analyze(model, torch.randn(1, 3, 24, 24))
