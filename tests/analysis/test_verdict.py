import html
import re
import shlex

import pytest
import timm
import torch

import modeling_locality as ml
from modeling_locality.analysis.explored_blocks import select_blocks, spread_layers
from modeling_locality.analysis.findings import early_locality, findings
from modeling_locality.core.errors import UserError
from modeling_locality.reports import plots
from modeling_locality.reports.explorer import explorer_data
from modeling_locality.reports.gallery import gallery
from tests.support.families import EXAMPLES, TIMM
from tests.support.files import noise, write_images
from tests.support.models import save, tiny


def titles(result):
    return [finding.title for finding in result.verdict]


def test_each_finding_follows_from_its_figure():
    result = ml.analyze(tiny(), torch.randn(2, 3, 32, 32))
    result.summary.update(mad=[[0.05, 0.3], [0.3, 0.3]], max_outlier_fraction=0.001, cls_patch_cosine=[0.9, 0.3])
    assert titles(result) == ["It looks healthy"]
    assert "4 of its 4 heads attend to other patches, and 1 of the 4 mostly to nearby ones" in result.verdict[0].text
    result.summary.update(mad=[[0.3, 0.3], [0.3, 0.3]], max_outlier_fraction=0.02, cls_patch_cosine=[0.3, 0.9])
    assert titles(result) == [
        "2.0% of its patches are outliers",
        "None of its heads looks locally",
        "Its last patches resemble CLS",
    ]


def test_the_suggested_command_runs_whatever_the_names(cli, tmp_path, monkeypatch, blank_plots):
    monkeypatch.chdir(tmp_path)
    model, photos = save(tiny(), tmp_path / "my model; $x"), write_images(tmp_path / "-it's <mine>", "a.png", "b.png")
    cli("analyze", model, "--data", photos, "--outlier_ratio", 1.01, "--output_dir", "out")
    command = html.unescape(re.search("<pre><code>(.*?)</code>", (tmp_path / "out/report.html").read_text())[1])
    assert str(tmp_path) not in command
    assert "Saved a" in cli(*shlex.split(command)[1:])


def test_no_command_is_offered_that_would_be_refused():
    result = ml.analyze(EXAMPLES["BEiT"].make(), noise(), outlier_ratio=1.0001)
    assert "outliers" in titles(result)[0]
    assert not any(finding.command for finding in result.verdict)


def test_models_are_drawn_at_the_same_blocks_and_a_peak_blanks_no_other_map():
    results = ml.analyze([tiny(num_hidden_layers=4), tiny(num_hidden_layers=4)], noise(), outlier_ratio=1.2)
    for values in results[0].samples[0].norms.values():
        values[0, 0] *= 1000
    first, second = ([cell.axes[0] for cell in gallery(result, results).subfigs[1:]] for result in results)
    assert [axis.get_title() for axis in first] == [axis.get_title() for axis in second]
    for axis in first + second:
        drawn = axis.images[1]
        assert drawn.colorbar is not None
        assert drawn.norm(drawn.get_array()).max() >= 1 / 3


def test_the_explorer_keeps_each_models_most_local_block_and_those_asked_for(monkeypatch):
    assert spread_layers(9)[:3] == [8, 0, 4]
    results = ml.analyze([tiny(num_hidden_layers=6), tiny(num_hidden_layers=12)], torch.randn(3, 3, 16, 16))
    assert len(explorer_data(results)["depths"]) == 12
    for result, local in zip(results, (1, 7), strict=True):
        mad = [[0.1 if layer == local else 0.4] * 2 for layer in range(len(result.layouts))]
        result.summary.update(mad=mad, max_outlier_fraction=0)
        result.snapshot_bytes = dict.fromkeys(result.snapshot_bytes, 1)
    for budget, asked, depths, photos in [
        (12, [], [(1, 3), (3, 7), (5, 11)], 2),
        (4, [], [(1, 3), (3, 7)], 1),
        (6, [5], [(4, 9), (1, 3), (3, 7)], 1),
        (0, [5], [(4, 9)], 1),
    ]:
        monkeypatch.setattr("modeling_locality.analysis.explored_blocks.EXPLORER_BYTES", budget)
        assert select_blocks(results, asked) == (depths, photos)


def test_a_block_is_asked_for_by_its_number(monkeypatch):
    monkeypatch.setattr("modeling_locality.analysis.explored_blocks.EXPLORER_BYTES", 0)
    assert explorer_data([ml.analyze(tiny(), noise())]) is None
    assert explorer_data([ml.analyze(tiny(), noise(), explorer_blocks=[2])])["depths"] == [(1,)]
    for block in (0, 3):
        with pytest.raises(UserError, match="explorer_blocks"):
            ml.analyze(tiny(), noise(), explorer_blocks=[block])


def test_only_the_blocks_with_the_bias_show_one():
    result = ml.analyze(tiny(num_hidden_layers=3, use_gaussian_bias=True, gaussian_bias_blocks=[2]), noise())
    assert [len(heads) for heads in result.to_dict()["gaussian_strength"]] == [0, 2, 0]
    assert [block.layer for block in result.snapshots if "gaussians" in block.photos[0]] == [1]
    [axis] = plots.by_head([result], "gaussian_width").axes
    assert axis.collections[0].get_offsets()[:, 0].tolist() == [2, 2]
    assert (axis.get_xlim(), axis.get_title()) == ((0.5, 3.5), result.name)


def test_a_comparison_says_which_model_is_more_local_early():
    late, early = results = ml.analyze([tiny(num_hidden_layers=3), tiny(num_hidden_layers=3)], noise())
    assert early.name == f"{late.name} (2)"
    late.name, early.name = "late", "early"
    late.summary["mad"] = [[0.3, 0.5], [0.0, 0.0], [0.0, 0.0]]
    early.summary["mad"] = [[0.1, 0.3], [0.4, 0.4], [0.4, 0.4]]
    sentence = early_locality(results)
    assert sentence.startswith("early is more local early on")
    assert sentence.endswith("0.200 for early, 0.400 for late.")
    lines = plots.mad_by_block(results).axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [[0.4, 0, 0], [0.2, 0.4, 0.4]]
    early.summary["mad"][0] = [0.4, 0.395]
    assert "about equally local" in early_locality(results)


def test_the_readout_is_recommended_for_the_families_that_gained_from_it():
    for name, gained in (("SigLIP", True), ("ViT", True), ("DINOv2", False)):
        verdict = ml.analyze(EXAMPLES[name].make(), noise()).verdict
        assert any("--readout auto" in finding.command for finding in verdict) == gained


@pytest.mark.parametrize(("name", "converts"), [("eva02_tiny_patch14_224", False), ("vit_tiny_patch16_224", True)])
def test_a_timm_model_with_outliers_gets_a_command_only_if_it_converts(name, converts):
    finding = ml.analyze(timm.create_model(name, **TIMM), noise(), outlier_ratio=1.0001).verdict[0]
    assert "outliers" in finding.title
    assert ("--test_time_registers" in finding.command) == converts
    assert ("`convert` cannot add a register" in finding.text) != converts


@torch.no_grad()
def model_that_attends_to(place):
    """Return a one-head model in which every patch attends only to `place`."""
    model = tiny(hidden_size=64, num_attention_heads=1)
    for layer in model.vit.layers:
        attention = layer.attention
        layer.layernorm_before.reset_parameters()
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight.copy_(5 * torch.eye(64))
            projection.bias.zero_()
        if place == "CLS or registers":
            cls_token = model.vit.embeddings.cls_token
            cls_token.zero_()[..., 0] = 1000
            attention.q_proj.weight.zero_()
            attention.q_proj.bias[0] = 50
    return model


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("place", ["their own patch", "CLS or registers"])
def test_heads_that_ignore_other_patches_are_neither_healthy_nor_local(place, renormalize, side):
    result = ml.analyze(model_that_attends_to(place), torch.randn(2, 3, side, side), renormalize=renormalize)
    assert titles(result)[0] == f"Its heads attend mostly to {place}"
    assert findings(result)[0].startswith("None of its 2 heads attends locally")


def test_one_head_on_its_own_patch_does_not_pass_for_a_local_head():
    result = ml.analyze(tiny(), torch.randn(2, 3, 32, 32))
    result.summary.update(min_mad=0.001, mad=[[0.001, 0.3], [0.4, 0.4]], self_attention=[[0.99, 0.0], [0.0, 0.0]])
    result.summary.update(prefix_attention=[[0, 0], [0, 0]], max_outlier_fraction=0, cls_patch_cosine=[0, 0])
    [finding] = result.verdict
    assert finding.title == "None of its heads looks locally"
    assert "the lowest is 0.30" in finding.text
