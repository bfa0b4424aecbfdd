import csv
import re

import pytest

from tests.support.files import read_json, write_images
from tests.support.models import LOCAT, save, tiny


def test_several_models_share_one_self_contained_report_and_names_stay_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hostile = "=<script>$\\x$ 猫"
    save(tiny(**LOCAT), tmp_path / hostile)
    save(tiny(num_hidden_layers=3), tmp_path / "plain")
    write_images(tmp_path / "<b>photos", "<img src=x>$_$.png", "b.png")
    cli("analyze", hostile, "plain", "--data", "<b>photos", "--output_dir", "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert all(source.startswith("data:image/") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "The learned Gaussians" in page
    assert re.search("<h2>(.*)</h2>", page)[1] == "Which model looks locally"
    assert (tmp_path / "out/plane.png").exists()
    rows = list(csv.DictReader((tmp_path / "out/heads.csv").read_text().splitlines()))
    assert [row["model"] for row in rows] == [f"'{hostile}"] * 4 + ["plain"] * 6
    records = read_json(tmp_path / "out/metrics.json")["models"]
    assert float(rows[-1]["mad"]) == records[1]["mad"][2][1]


def test_without_data_it_is_a_demonstration(cli, tmp_path):
    cli("analyze", save(tiny(), tmp_path / "model"), "--output_dir", tmp_path, "--probes")
    page, metrics = (tmp_path / "report.html").read_text(), read_json(tmp_path / "metrics.json")
    assert "only a demonstration" in page
    assert "too few outliers to judge" in page
    assert (metrics["format_version"], metrics["num_images"]) == (1, 3)
    assert metrics["min_mad"] == pytest.approx(min(map(min, metrics["mad"])))
