import re

import pytest
import torch

from modeling_locality import LocalityViTModel, add_test_time_registers, analyze
from modeling_locality.analysis.probes import neighbour_cosine
from modeling_locality.models import move_peaks_to_register
from tests.support.models import save, scramble, tiny_config


def model_with_outliers():
    """Neuron 7 of the first block fires hugely on a flat white patch, and only there."""
    model = scramble(
        LocalityViTModel(tiny_config(hidden_size=32, num_hidden_layers=2, position_embedding_type="none")), 0.02
    )
    with torch.no_grad():
        model.embeddings.cls_token.normal_()
        model.embeddings.projection.weight[0] = 0.3
        model.embeddings.projection.weight[1:] *= 5
        model.embeddings.projection.weight[1:] -= model.embeddings.projection.weight[1:].mean((1, 2, 3), keepdim=True)
        mlp = model.layers[0].mlp
        mlp.fc1.weight[7], mlp.fc1.bias[7], mlp.fc2.weight[:, 7] = torch.eye(32)[0] * 100, -540, torch.eye(32)[1] * 20
    return model


def photos_with_a_white_patch(count):
    pixels = torch.randn(count, 3, 16, 16)
    pixels -= torch.nn.functional.avg_pool2d(pixels, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    for image in pixels:
        top, left = (4 * torch.randint(4, (2,))).tolist()
        image[:, top : top + 4, left : left + 4] = 0.5
    return pixels


def test_peaks_move_to_the_last_prefix_token():
    activations = torch.tensor([[[1.0, 1], [0, 0], [-9, 2], [3, 4]]])
    assert move_peaks_to_register(activations, [0], 2).tolist() == [[[1, 1], [-9, 0], [0, 2], [0, 4]]]
    assert move_peaks_to_register(activations, [0], 2, 2).tolist() == [[[-9, 1], [-9, 0], [0, 2], [0, 4]]]


def test_outliers_that_stay_are_reported_with_what_to_try(caplog):
    model = add_test_time_registers(model_with_outliers(), photos_with_a_white_patch(8), min_cosine=1.5)
    assert model.config.register_neurons is None
    assert re.search(r"fell short.*`--min_cosine [\d.]+` would", caplog.text)


def test_a_cure_that_holds_only_on_the_calibration_photos_falls_short(caplog):
    source, photos = model_with_outliers(), photos_with_a_white_patch(8)
    mlp = source.layers[1].mlp
    with torch.no_grad():  # a later neuron for black patches, which only the checked photos have
        mlp.fc1.weight[3], mlp.fc1.bias[3], mlp.fc2.weight[:, 3] = torch.eye(32)[0] * -100, -540, torch.eye(32)[2] * 20
    photos[1::2, :, :4, :4] = -0.5
    add_test_time_registers(source, photos)
    assert "This fell short: over a tenth of the outliers remain. Try more photos" in caplog.text


def test_a_test_time_register_removes_planted_outliers_and_saves_as_an_ordinary_model(tmp_path, caplog):
    source, unseen = model_with_outliers(), photos_with_a_white_patch(6)
    assert analyze(source, unseen).to_dict()["max_outlier_fraction"] == 1 / 16
    model = add_test_time_registers(source, photos_with_a_white_patch(8))
    assert [0, 7] in model.config.register_neurons
    assert not model.embeddings.register_tokens.any()
    assert "from 6.25% to 0.00%" in caplog.text
    assert source.config.register_neurons is None
    loaded = LocalityViTModel.from_pretrained(save(model, tmp_path))
    result = analyze(loaded, unseen).to_dict()
    assert result["max_outlier_fraction"] == 0
    assert result["prefix_norms"][-1][1] > 50
    torch.testing.assert_close(loaded(unseen).pooler_output[2], model(unseen[2:3]).pooler_output[0])


@pytest.mark.download
@pytest.mark.parametrize("name", ["facebook/dinov2-base", "google/siglip-base-patch16-224"])
def test_pretrained_models_lose_their_outliers_on_unseen_photos(name, shared, caplog):
    """SigLIP needs several registers to stay within `min_cosine`."""
    add_test_time_registers(name, sorted((shared / "data/coco-sample/images").iterdir())[:16])
    print(caplog.text)
    figures = re.search(r"from ([\d.]+)% to ([\d.]+)% of patches, and .* has cosine ([\d.]+) ", caplog.text)
    before, after, cosine = map(float, figures.groups())
    assert before > 1
    assert after < before / 10
    assert cosine >= 0.96


def test_without_outliers_nothing_changes(caplog):
    source, pixels = LocalityViTModel(tiny_config()).eval(), torch.randn(4, 3, 16, 16)
    model = add_test_time_registers(source, pixels)
    assert "no outliers" in caplog.text
    assert torch.equal(model(pixels).last_hidden_state, source(pixels).last_hidden_state)


def test_neighbour_cosine_by_hand():
    embeddings = torch.tensor([[[1.0, 1], [1, 0]], [[0, 0], [0, 2]]])[None]  # the last patch is at a right angle
    assert neighbour_cosine(embeddings).tolist() == [[[1, 0.5], [0.5, 0]]]


def test_probes_find_the_class_in_outliers_that_hold_it_and_position_in_normal_tokens():
    model = scramble(LocalityViTModel(tiny_config(hidden_size=32)), 0.01)
    model.embeddings.position_embeddings.data.normal_()
    labels, pixels = torch.arange(160) % 4, torch.randn(160, 3, 16, 16)
    pixels[:, 0, 0, 0] = labels.float()
    model.embeddings.register_forward_pre_hook(lambda _, inputs: setattr(model, "seen", inputs[0][:, 0, 0, 0].long()))

    def plant(_, __, states):  # two tokens at random places forget everything but the class
        for image, label in zip(states, model.seen, strict=True):
            image[1 + torch.randperm(16)[:2]] = 100 * torch.eye(32)[label] + torch.randn(2, 32)

    model.layers[1].register_forward_hook(plant)
    rows = [{"pixel_values": image, "label": label} for image, label in zip(pixels, labels, strict=True)]
    probes = analyze(model, rows, probes=True, batch_size=32).to_dict()["probes"]
    assert probes["num_outliers"] == 320
    assert probes["class_accuracy"]["outlier"] == 1
    assert probes["class_accuracy"]["normal"] < 0.5
    assert probes["position_accuracy"]["normal"] > 0.9
    assert probes["position_accuracy"]["outlier"] < 0.25
    assert probes["position_accuracy_by_guessing"]["normal"] == pytest.approx(1 / 16, abs=0.06)
    # The norm of a patch of 48 standard normal values.
    assert probes["pixel_error_by_guessing"]["outlier"] == pytest.approx(48**0.5, abs=0.3)
    assert probes["pixel_error"]["normal"] < probes["pixel_error"]["outlier"]
    assert probes["neighbour_cosine"]["normal"] == pytest.approx(0, abs=0.1)
