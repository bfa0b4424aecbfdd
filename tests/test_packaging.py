import shutil
import sys

import pytest

from tests.support.files import read_json
from tests.support.processes import ROOT, run


@pytest.mark.slow
def test_the_wheel_works_away_from_the_checkout(tmp_path):
    for name in ("modeling_locality", "configs", "model_cards"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("dist/*.whl")
    )
    script = f"""
import evaluate, modeling_locality
from modeling_locality.cli import main
assert modeling_locality.__file__.startswith({str(tmp_path)!r})
assert main(["train", "quickstart", "--num_train_epochs", "1"]) == 0
assert main(["analyze", "runs/quickstart"]) == 0
assert main(["predict", "runs/quickstart", "demo:photos", "--output_dir", "labels"]) == 0
evaluate.load(modeling_locality.metric_path("segmentation_iou"))
"""
    run(sys.executable, "-c", script, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert read_json(tmp_path / "runs/quickstart/all_results.json")["eval_samples"] == 360
    assert (tmp_path / "reports/analysis/report.html").exists() and (tmp_path / "labels/predictions.csv").exists()
