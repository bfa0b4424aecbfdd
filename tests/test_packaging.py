import os
import shutil
import sys

import pytest

from locality_command import openmp_settings
from tests.support.files import read_json
from tests.support.processes import ROOT, run


@pytest.mark.slow
def test_the_wheel_works_away_from_the_checkout(tmp_path):
    for name in ("modeling_locality", "configs", "model_cards"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "locality_command.py"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("dist/*.whl")
    )
    script = f"""
import evaluate, locality_command, modeling_locality
from locality_command import main
assert locality_command.__file__.startswith({str(tmp_path)!r})
assert modeling_locality.__file__.startswith({str(tmp_path)!r})
assert main(["train", "quickstart", "--num_train_epochs", "1"]) == 0
assert main(["analyze", "runs/quickstart"]) == 0
assert main(["predict", "runs/quickstart", "demo:photos", "--output_dir", "labels"]) == 0
evaluate.load(modeling_locality.metric_path("segmentation_iou"))
"""
    run(sys.executable, "-c", script, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert read_json(tmp_path / "runs/quickstart/all_results.json")["eval_samples"] == 360
    assert (tmp_path / "reports/analysis/report.html").exists()
    assert (tmp_path / "labels/predictions.csv").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's settings")
@pytest.mark.parametrize("start", [("-m", "modeling_locality"), ("-c", "import locality_command as c; c.main()")])
def test_the_command_line_loads_openmp_with_a_short_spin(monkeypatch, start):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    printed = run(sys.executable, *start, "--version", cwd=ROOT, env={"OMP_DISPLAY_ENV": "verbose"})
    assert "GOMP_SPINCOUNT = '3000'" in printed


@pytest.mark.parametrize(
    ("given", "added"), [({"GOMP_SPINCOUNT": "7"}, {"KMP_BLOCKTIME": "0"}), ({"OMP_WAIT_POLICY": "active"}, {})]
)
def test_the_users_openmp_settings_win(monkeypatch, given, added):
    monkeypatch.setattr(os, "environ", given)
    assert openmp_settings() == added
