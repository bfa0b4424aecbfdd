import html
import re
import shlex

import timm
import torch

import modeling_locality as ml
from modeling_locality.analysis.snapshots import block_priority
from modeling_locality.reports.explorer import explorer_data
from modeling_locality.reports.gallery import gallery
from tests.support.families import EXAMPLES, TIMM
from tests.support.files import noise, write_images
from tests.support.models import save, tiny


def titles(result):
    return [finding.title for finding in result.verdict]


def test_each_finding_follows_from_its_figure():
    result = ml.analyze(tiny(), torch.randn(2, 3, 32, 32))
    result.summary.update(min_mad=0.05, max_outlier_fraction=0.001, cls_patch_cosine=[0.9, 0.3])
    assert titles(result) == ["It looks healthy"]
    result.summary.update(min_mad=0.3, max_outlier_fraction=0.02, cls_patch_cosine=[0.3, 0.9])
    assert titles(result) == [
        "2.0% of its patches are outliers",
        "None of its heads looks locally",
        "Its last patches resemble CLS",
    ]


def test_the_cure_is_a_command_that_runs_whatever_the_names(cli, tmp_path, monkeypatch, blank_plots):
    monkeypatch.chdir(tmp_path)
    model, photos = save(tiny(), tmp_path / "my model; $x"), write_images(tmp_path / "-it's <mine>", "a.png", "b.png")
    cli("analyze", model, "--data", photos, "--outlier_ratio", 1.01, "--output_dir", "out")
    command = html.unescape(re.search("<pre><code>(.*?)</code>", (tmp_path / "out/report.html").read_text())[1])
    assert str(tmp_path) not in command and "Saved a" in cli(*shlex.split(command)[1:])


def test_no_command_is_offered_that_would_be_refused():
    result = ml.analyze(EXAMPLES["BEiT"].make(), noise(), outlier_ratio=1.0001)
    assert "outliers" in titles(result)[0] and not any(finding.command for finding in result.verdict)


def test_models_are_drawn_at_the_same_blocks_on_the_same_scales():
    results = ml.analyze([tiny(num_hidden_layers=4), tiny(num_hidden_layers=4)], noise(), outlier_ratio=1.2)
    first, second = (
        [(axis.get_title(), axis.images[1].get_clim()) for axis in gallery(result, results).axes[1:]]
        for result in results
    )
    assert first == second


def test_the_explorer_keeps_to_its_budget_with_the_same_blocks_for_all(monkeypatch):
    assert block_priority(12)[:4] == [11, 0, 8, 4]
    monkeypatch.setattr("modeling_locality.jobs.analyze.EXPLORER_BYTES", 2 * 4 * 2 * 65 * 123)
    models = [tiny(num_hidden_layers=6), tiny(num_hidden_layers=6, num_register_tokens=1)]
    shown = explorer_data(ml.analyze(models, torch.randn(3, 3, 32, 32)))["models"]
    assert [[block["layer"] for block in model["blocks"]] for model in shown] == [[0, 3, 5]] * 2


def test_the_readout_is_recommended_for_the_families_that_gained_from_it():
    for name, gained in (("SigLIP", True), ("ViT", True), ("DINOv2", False)):
        verdict = ml.analyze(EXAMPLES[name].make(), noise()).verdict
        assert any("--readout auto" in finding.command for finding in verdict) == gained


def test_a_timm_model_that_does_not_convert_gets_no_command():
    eva = timm.create_model("eva02_tiny_patch14_224", **TIMM)
    assert not any(finding.command for finding in ml.analyze(eva, noise(), outlier_ratio=1.0001).verdict)
