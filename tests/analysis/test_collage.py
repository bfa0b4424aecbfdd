import pytest
import timm
import torch
from torch.nn import functional as F

import modeling_locality as ml
from modeling_locality.analysis.protocols.collage import Labelled, PatchProbe, make_collages
from modeling_locality.backbones.loading import open_backbone
from tests.support.families import TIMM
from tests.support.files import class_folders, read_json
from tests.support.models import build, save, scramble, tiny, tiny_config


def collages_of(labels, model, size=32):
    """Collages of plain images, whose pixels hold their class."""
    masks = torch.as_tensor(labels).view(-1, 1, 1).expand(-1, size, size)
    return make_collages(Labelled(masks[:, None].expand(-1, 3, -1, -1).float(), masks), open_backbone(model)[1])


def probe_score(features_of, num_labels=10):
    masks = collages_of(torch.randint(num_labels, (1600,)), tiny()).masks
    probe = PatchProbe(num_labels)
    for mask in masks[:200]:
        probe.add(features_of(mask), mask)
    probe.fit()
    for mask in masks[200:]:
        probe.score(features_of(mask), mask)
    return probe.matrix.compute()


def test_a_collage_by_hand():
    pixel_values, masks = collages_of([5, 6, 7, 8, 9], tiny(), size=8)
    assert masks[0].tolist() == [[5] * 6 + [6] * 6] * 6 + [[7] * 6 + [8] * 6] * 6  # the seams halve the middle patch
    assert masks[1, ::11, ::11].tolist() == [[9, 5], [6, 7]]
    assert torch.equal(pixel_values[:, 0], masks.float())


@pytest.mark.parametrize("size", [4, 9, 10, 11, 32])
def test_the_seams_halve_a_patch_at_any_size(size):
    [mask] = collages_of([0, 1, 2, 3], tiny(), size).masks
    assert len(mask) % 4 == 0
    assert int((mask[0] == 0).sum()) % 4 == int((mask[:, 0] == 0).sum()) % 4 == 2


def test_each_patchs_true_class_scores_what_the_grid_allows():
    """Of 60 rows and columns, 2 each lie in a patch that is given its neighbour's class. That is right 1 time in 10."""
    wrong = (1 - (58 / 60) ** 2) * 0.9
    scores = probe_score(lambda mask: F.one_hot(mask[::4, ::4], 10).float())
    assert scores["pixel_accuracy"] == pytest.approx(1 - wrong, abs=0.005)
    assert scores["mean_iou"] == pytest.approx((1 - wrong) / (1 + wrong), abs=0.01)


def test_each_patchs_class_shares_score_almost_fully():
    assert probe_score(lambda mask: F.one_hot(mask, 10).float().view(15, 4, 15, 4, 10).mean((1, 3)))["mean_iou"] > 0.99


def test_random_features_score_by_chance():
    scores = probe_score(lambda mask: torch.randn(15, 15, 16))
    assert scores["pixel_accuracy"] == pytest.approx(1 / 10, abs=0.025)
    assert scores["mean_iou"] < 1 / 19 + 0.005  # that of even guesses


def test_features_of_the_whole_collage_score_poorly():
    assert probe_score(lambda mask: F.one_hot(mask, 10).float().mean((0, 1)).expand(15, 15, 10))["mean_iou"] < 0.3


def test_the_command_scores_and_compares_any_backbone(cli, tmp_path):
    """With no positions and nearly no mixing, a patch's features follow its colour, and so its class."""
    config = tiny_config(position_embedding_type="none")
    local = save(scramble(ml.LocalityViTModel(config), 0.005), tmp_path / "local")
    blind = tiny(ml.LocalityViTModel, patch_size=8)
    torch.nn.init.zeros_(blind.embeddings.projection.weight)
    flags = ["--protocol", "collage", "--data", class_folders(tmp_path / "data"), "--output_dir", tmp_path / "out"]
    cli("evaluate", local, save(blind, tmp_path / "blind"), *flags)
    first, second = read_json(tmp_path / "out/results.json")["models"]
    assert (first["samples"], first["train_samples"]) == (21, 24)
    assert min(first["mean_iou"], first["single_mean_iou"]) > 0.85
    assert second["outcome"] == "worse"
    assert second["difference"]["single_mean_iou"] < -0.5


@pytest.mark.parametrize("make", [lambda: timm.models.VisionTransformer(**TIMM), lambda: build("swin")])
def test_an_encoder_of_one_size_and_swin_are_scored(tmp_path, make):
    assert ml.evaluate(make(), class_folders(tmp_path), protocol="collage")["single_mean_iou"] > 0.5


def test_fewer_than_four_images_are_refused(tmp_path):
    with pytest.raises(ml.UserError, match="only 3 scored ones"):
        ml.evaluate(tiny(), class_folders(tmp_path, test=3), protocol="collage")
