"""The backbones inside transformers' own decoders."""

import pytest
import torch
import transformers as hf

from modeling_locality import LocalityViTBackbone, convert
from tests.support.models import SIZES, VARIANTS, build, save, scramble, tiny, tiny_config


def test_the_backbone_works_in_upernet(tmp_path):
    config = tiny_config(num_hidden_layers=4, out_indices=[1, 2, 3, 4], use_gaussian_bias=True, num_register_tokens=2)
    model = hf.UperNetForSemanticSegmentation(
        hf.UperNetConfig(backbone_config=config, hidden_size=8, auxiliary_in_channels=16, num_labels=5)
    )
    pixels = torch.randn(2, 3, 16, 24)
    outputs = model(pixels, labels=torch.randint(5, (2, 16, 24)))
    outputs.loss.backward()
    assert outputs.logits.shape == (2, 5, 16, 24)
    assert all(parameter.grad is not None for parameter in model.backbone.parameters())
    model.eval().save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(pixels).logits, model(pixels).logits)


def test_the_backbone_loads_from_a_classifier(tmp_path):
    source = tiny(num_register_tokens=1)
    pixels = torch.randn(1, 3, 8, 12)
    backbone = LocalityViTBackbone.from_pretrained(save(source, tmp_path), out_indices=[1, 2])
    maps = backbone(pixels).feature_maps
    assert backbone.channels == [16, 16]
    assert maps[0].shape == (1, 16, 2, 3)
    torch.testing.assert_close(maps[1].flatten(2).mT, source.vit(pixels).last_hidden_state[:, 2:])


@pytest.mark.parametrize("reshape", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_the_feature_maps_are_those_of_dinov2s_backbone(tmp_path, reshape, normalize):
    source = scramble(hf.Dinov2Model(hf.Dinov2Config(**SIZES)))
    source.save_pretrained(tmp_path / "theirs")
    convert(source).save_pretrained(tmp_path / "ours")
    options = {"out_indices": [0, 1, 2], "reshape_hidden_states": reshape, "apply_layernorm": normalize}
    pixels = torch.randn(2, 3, 16, 24)
    expected = hf.Dinov2Backbone.from_pretrained(tmp_path / "theirs", **options)(pixels).feature_maps
    found = LocalityViTBackbone.from_pretrained(tmp_path / "ours", **options)(pixels).feature_maps
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_unreshaped_maps_are_one_token_and_then_the_patches(variant):
    backbone = build(variant, hf.AutoBackbone, out_indices=[1, 2])
    pixels = torch.randn(1, 3, 16, 24)
    expected = [maps.flatten(2).mT for maps in backbone(pixels).feature_maps]
    backbone.config.reshape_hidden_states = False
    torch.testing.assert_close([tokens[:, 1:] for tokens in backbone(pixels).feature_maps], expected)


@pytest.mark.parametrize("fields", [{}, {"num_register_tokens": 2}, {"use_cls_token": False, "pooling": "mean"}])
@pytest.mark.parametrize("decoder", ["DPT", "DepthAnything"])
def test_the_backbone_works_in_depth_estimators(tmp_path, decoder, fields):
    backbone = tiny_config(num_hidden_layers=4, out_indices=[1, 2, 3, 4], reshape_hidden_states=False, **fields)
    sizes = {"neck_hidden_sizes": [4, 4, 4, 4], "fusion_hidden_size": 8, "reassemble_hidden_size": 16, "patch_size": 4}
    config = getattr(hf, f"{decoder}Config")(backbone_config=backbone, **sizes)
    model = scramble(hf.AutoModelForDepthEstimation.from_config(config))
    pixels = torch.randn(2, 3, 16, 24)
    depth = model(pixels).predicted_depth
    assert depth.shape[2] == 1.5 * depth.shape[1]
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(pixels).predicted_depth, depth)


def test_tying_the_last_hidden_state_does_not_normalise_the_feature_maps_twice():
    backbone = tiny(LocalityViTBackbone)
    pixels = torch.randn(1, 3, 16, 16)
    tied = backbone(pixels, output_hidden_states=True, tie_last_hidden_states=True)
    assert torch.equal(tied.feature_maps[0], backbone(pixels).feature_maps[0])
    assert torch.equal(tied.hidden_states[-1], backbone.vit(pixels).last_hidden_state)
