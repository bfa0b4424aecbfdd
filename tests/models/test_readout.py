import pytest
import torch
from huggingface_hub.errors import StrictDataclassError

import modeling_locality as ml
from modeling_locality.models import read_out
from tests.support.files import mask_folders, read_json
from tests.support.models import SEGMENTER, save, tiny, tiny_config

READOUT = {"readout_blocks": [1, 3], "readout_smoothing": 0.8}
DEEP = {"num_hidden_layers": 4, "num_register_tokens": 1}


def smoothed_by_loop(patches, deviation):
    rows, columns = patches.shape[1:3]
    y, x = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    result = torch.empty_like(patches)
    for row in range(rows):
        for column in range(columns):
            weights = torch.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * deviation**2))
            result[:, row, column] = (patches * weights[..., None]).sum((1, 2)) / weights.sum()
    return result


def expected_patches(encoder, pixels):
    states = encoder(pixels, output_hidden_states=True).hidden_states
    mean = (encoder.layernorm(states[1]) + encoder.layernorm(states[3]))[:, 2:] / 2
    return smoothed_by_loop(mean.unflatten(1, (3, 5)), 0.8)


def test_smoothing_keeps_a_constant_at_the_border():
    torch.testing.assert_close(read_out([torch.full((1, 2, 7, 3), 5.0)], 2.0), torch.full((1, 2, 7, 3), 5.0))


@torch.no_grad()
def test_the_backbone_and_the_features_are_the_readout():
    model, pixels = tiny(ml.LocalityViTBackbone, **DEEP, **READOUT), torch.randn(2, 3, 12, 20)
    expected = expected_patches(model.vit, pixels)
    torch.testing.assert_close(model(pixels).feature_maps[-1].permute(0, 2, 3, 1), expected)
    torch.testing.assert_close(torch.as_tensor(ml.extract_features(model, pixels).patches), expected)


@pytest.mark.parametrize("head", ["linear", "mlp", "multiscale", "guided"])
@torch.no_grad()
def test_each_head_reads_it_in_place_of_the_last_block(head):
    model, pixels = tiny(SEGMENTER, segmentation_head=head, **DEEP, **READOUT), torch.randn(2, 3, 12, 20)
    maps = model.head_inputs(pixels)
    torch.testing.assert_close(maps[-1].permute(0, 2, 3, 1), expected_patches(model.vit, pixels))
    torch.testing.assert_close(model(pixels).logits, model(pixels, feature_maps=maps).logits)


@torch.no_grad()
def test_it_changes_dense_features_only():
    source, pixels = tiny(**DEEP), torch.randn(2, 3, 16, 16)
    model = ml.convert(source, **READOUT)
    assert torch.equal(model(pixels).logits, source(pixels).logits)
    assert torch.equal(model.vit(pixels).last_hidden_state, source.vit(pixels).last_hidden_state)


@torch.no_grad()
def test_hummingbird_reads_it(tmp_path):
    """A model that reads its first block scores the same whatever its later blocks do."""
    data, model = mask_folders(tmp_path / "data"), tiny(readout_blocks=[1])
    before = ml.evaluate(save(model, tmp_path / "a"), data, protocol="hummingbird")["mean_iou"]
    model.vit.layers[1].mlp.fc2.weight.normal_(std=100)
    assert ml.evaluate(save(model, tmp_path / "b"), data, protocol="hummingbird")["mean_iou"] == before
    assert (
        ml.evaluate(ml.convert(tmp_path / "b", readout_blocks=[2]), data, protocol="hummingbird")["mean_iou"] < before
    )


@pytest.mark.parametrize("value", [[], [0], [3], [1, 1], [-1], -0.5, float("nan")], ids=str)
def test_impossible_readouts_are_refused(value):
    name = "readout_blocks" if isinstance(value, list) else "readout_smoothing"
    with pytest.raises(StrictDataclassError, match=name):
        tiny_config(**{name: value})


def test_a_reader_of_format_1_is_kept_from_a_model_that_it_would_misread(tmp_path):
    for name, fields, version in (("plain", {}, 1), ("read", {"readout_smoothing": 1}, 2)):
        model = tiny(**fields)
        assert read_json(save(model, tmp_path / name) / "config.json")["format_version"] == version
        assert type(model).from_pretrained(tmp_path / name).config.has_readout == bool(fields)


def test_a_trained_segmenter_keeps_its_readout_or_says_how_far_it_moved(tmp_path, caplog):
    with pytest.raises(ml.UserError, match="trained on its present readout"):
        ml.convert(tiny(SEGMENTER), readout="auto", data=mask_folders(tmp_path))
    ml.convert(tiny(SEGMENTER), readout_blocks=[1])
    assert "pooled vector 0, logits 0." in caplog.text
