import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForSemanticSegmentation

import modeling_locality as ml
from modeling_locality.analysis.protocols.tiling import enlarged_argmax
from modeling_locality.tasks.segmentation.merging import MergingSegmenter, group_tokens
from tests.support.files import mask_folders, noise
from tests.support.models import SEGMENTER, build, save, tiny


def test_tokens_that_are_alike_share_a_group():
    kinds = torch.stack([torch.randperm(60) % 5 for _ in range(2)])
    groups = group_tokens(torch.randn(5, 16)[kinds] + 0.01 * torch.randn(2, 60, 16), 5)
    assert torch.equal(groups[:, None] == groups[..., None], kinds[:, None] == kinds[..., None])


def test_a_rare_token_keeps_a_group_to_itself():
    tokens = torch.randn(16) + 0.01 * torch.randn(1, 100, 16)
    tokens[0, 37] = torch.randn(16)
    [groups] = group_tokens(tokens, 10)
    assert int((groups == groups[37]).sum()) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation_head": "guided", "num_register_tokens": 2},
        {"readout_blocks": [2, 4]},
        {"use_cls_token": False, "pooling": "mean"},
    ],
)
def test_merging_pairs_of_equal_tokens_changes_nothing(fields):
    """Halving every token's count leaves attention as it is. Prefix tokens would gain weight, so there it is off."""
    model = tiny(SEGMENTER, num_hidden_layers=4, position_embedding_type="none", **fields)
    if model.config.num_prefix_tokens:
        for layer in model.vit.layers[2:]:
            torch.nn.init.zeros_(layer.attention.v_proj.weight)
    pixels = torch.randn(2, 3, 12, 8).repeat(1, 1, 1, 2)
    lengths = []
    for layer in model.vit.layers:
        layer.register_forward_pre_hook(
            lambda _, args: lengths.append(args[0].shape[1] - model.config.num_prefix_tokens)
        )
    torch.testing.assert_close(MergingSegmenter(model, 0.5)(pixels).logits, model(pixels).logits, atol=1e-4, rtol=0)
    assert lengths == [12, 12, 6, 6, 12, 12, 12, 12]


def test_predict_and_evaluate_merge_tokens(tmp_path):
    folder = save(tiny(SEGMENTER), tmp_path / "model")
    [plain], [merged] = (ml.predict(folder, noise(0), merge_tokens=share) for share in (0, 0.5))
    assert 0.3 < np.mean(plain.mask == merged.mask) < 1
    data = mask_folders(tmp_path / "data")
    scores = [ml.evaluate(folder, data, merge_tokens=share, tile_size=8) for share in (0, 0.5)]
    assert scores[0]["mean_iou"] != scores[1]["mean_iou"]
    assert scores[1]["merge_tokens"] == 0.5


@pytest.mark.parametrize(
    ("variant", "share", "message"),
    [
        ("locat", 0.5, "Gaussian"),
        ("jumbo-rope", 0.5, "RoPE"),
        ("swin", 0.5, "Swin"),
        ("plain", 50, "0 to 0.9"),
        ("plain", -0.1, "0 to 0.9"),
    ],
)
def test_what_cannot_merge_is_refused(variant, share, message):
    with pytest.raises(ml.UserError, match=message):
        ml.predict(build(variant, AutoModelForSemanticSegmentation), noise(0), merge_tokens=share)


def test_a_classifier_does_not_merge():
    with pytest.raises(ml.UserError, match="applies to segmenters"):
        ml.predict(tiny(), noise(0), merge_tokens=0.5)


@pytest.mark.parametrize("size", [(190, 333), (64, 64), (25, 700)])
def test_enlarging_only_the_edges_gives_the_whole_interpolations_classes(size):
    logits = F.interpolate(torch.randn(1, 5, 4, 4), (30, 32), mode="bicubic")
    expected = F.interpolate(logits, size, mode="bilinear")[0].argmax(0)
    assert torch.equal(enlarged_argmax(logits[0], size).long(), expected)
