import csv
import json
import os
import shutil
import signal
import sys
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path

import datasets
import pytest
from scipy.stats import ttest_ind

from modeling_locality import LocalityTrainer
from modeling_locality.commands.studies.plan import Study
from modeling_locality.commands.studies.tables import Outcome, difference
from tests.support import processes
from tests.support.files import class_folders, noise, write_parquet, write_recipe
from tests.support.models import assert_same_weights

GRID = """\
recipe: tiny.yaml
seeds: [0, 1]
set: {max_steps: 4, locality_images: 4}
grid:
  pooling: [cls, prr]
"""


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def study(cli, tmp_path):
    write_recipe(tmp_path)
    data = class_folders(tmp_path / "data")

    def run(folder, *flags, text=GRID, status=0):
        (tmp_path / "study.yaml").write_text(text)
        return cli(
            "study", tmp_path / "study.yaml", "--data", data, "--output_dir", tmp_path / folder, *flags, status=status
        )

    return run


@pytest.mark.slow
def test_interrupted_sharded_and_rebuilt_studies_give_the_same_table(blank_plots, study, tmp_path, monkeypatch):
    study("whole")
    expected = (tmp_path / "whole/summary.csv").read_text()
    assert [row["seeds"] for row in table(tmp_path / "whole/summary.csv")] == ["2", "2"]
    page = (tmp_path / "whole/report.html").read_text()
    assert page.count("<figure>") == 3
    assert "The model was trained from scratch with the recipe" in page

    original, steps = LocalityTrainer.training_step, []

    def step(self, *args):
        steps.append(1)
        if len(steps) == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *args)

    monkeypatch.setattr(LocalityTrainer, "training_step", step)
    study("broken", status=143)
    study("broken")
    assert len(steps) == 16
    for shard in ("1/2", "0/2"):
        study("sharded", "--shard", shard)

    small = ("all_results.json", "locality_history.json")
    shutil.copytree(
        tmp_path / "whole",
        tmp_path / "small",
        ignore=lambda _, names: [n for n in names if "." in n and n not in small],
    )
    study("small", "--report_only")
    steps.clear()
    study("small")
    assert not steps
    assert {(tmp_path / name / "summary.csv").read_text() for name in ("broken", "sharded", "small")} == {expected}
    assert "learning_rate: 0.01 -> 0.1" in study("whole", "--learning_rate", 0.1, status=2)


def test_a_failed_run_leaves_the_others(study, tmp_path):
    text = "recipe: tiny.yaml\nconditions:\n  wild: {learning_rate: 1e30}\n  =<b>calm:\n"
    assert "1 runs failed" in study("out", text=text, status=1)
    wild, calm = table(tmp_path / "out/summary.csv")
    assert (wild["seeds"], wild["accuracy_mean"], calm["condition"], calm["seeds"]) == ("0", "", "'=<b>calm", "1")
    assert "<b>" not in (tmp_path / "out/report.html").read_text() + (tmp_path / "out/summary.md").read_text()


def test_a_condition_may_have_its_own_seeds(tmp_path):
    write_recipe(tmp_path, "data: demo:digits\n")
    (tmp_path / "study.yaml").write_text("recipe: tiny.yaml\nseeds: [3]\nconditions:\n  a:\n  b: {seeds: [3, 5]}\n")

    def runs(**flags):
        recipes = Study.load(str(tmp_path / "study.yaml"), flags).recipes(Path())
        return [recipe.output_dir.as_posix() for recipe in recipes]

    assert runs() == ["a/seed-3", "b/seed-3", "b/seed-5"]
    assert runs(seeds=["7"]) == ["a/seed-7", "b/seed-7"]


def test_means_spreads_and_main_effects_by_hand(study, tmp_path):
    grid = "grid:\n  a: {x: {}, y: {}}\n  b: {x: {}, y: {}}\n"
    text = f"recipe: tiny.yaml\nseeds: [0, 1]\n{grid}published:\n  a=x b=x: 0.9\n"
    scores = {"a=x_b=x": (0.1, 0.3), "a=x_b=y": (0.2, 0.2), "a=y_b=x": (0.4, 0.5), "a=y_b=y": (0.7, 0.6)}
    for name, values in scores.items():
        for seed, value in enumerate(values):
            (folder := tmp_path / f"out/{name}/seed-{seed}").mkdir(parents=True)
            (folder / "all_results.json").write_text(json.dumps({"eval_accuracy": value}))

    def figures(file):
        return [
            [float(row[name] or "nan") for name in ("accuracy_mean", "accuracy_std")]
            for row in table(tmp_path / "out" / file)
        ]

    study("out", "--report_only", text=text)
    assert figures("summary.csv")[0] == pytest.approx([0.2, 0.02**0.5])
    assert table(tmp_path / "out/summary.csv")[0]["published"] == "0.9"
    # a: seed 0 gains 0.3 and 0.5, seed 1 gains 0.2 and 0.4. b: seed 0 gains 0.1 and 0.3, seed 1 gains -0.1 and 0.1.
    assert figures("effects.csv") == [pytest.approx([0.35, 0.005**0.5]), pytest.approx([0.1, 0.02**0.5])]
    assert "+0.3500 ± 0.0707" in (tmp_path / "out/summary.md").read_text()

    (tmp_path / "out/a=y_b=y/seed-1/all_results.json").unlink()
    study("out", "--report_only", text=text)
    assert figures("effects.csv")[0] == pytest.approx([0.4, float("nan")], nan_ok=True)
    assert "±" not in study("out", "--report_only", "--seeds", 0, text=text)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (("--pooling", "mean"), GRID, "is what the condition"),
        (("--seed", 3), GRID, "use `seeds`"),
        (("--shard", "2/2"), GRID, "I/N"),
        ((), GRID.replace("prr", "max"), "must be one of"),
        ((), GRID.replace("seeds", "seed"), "Did you mean 'seeds'"),
        ((), "recipe: tiny.yaml", "either `grid` or `conditions`"),
        (("--report_only",), GRID, "no finished run"),
    ],
)
def test_mistakes_are_refused_before_any_run(study, tmp_path, flags, text, message):
    assert message in study("out", *flags, text=text, status=2)
    assert not list(tmp_path.glob("out/*/seed-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [("cutmix-ablation", 8), ("protocols", 6), ("architecture", 7), ("cpu-architecture", 5), ("cpu-protocol", 2)],
)
def test_the_shipped_studies_run(blank_plots, cli, tmp_path, monkeypatch, name, count):
    real = datasets.load_dataset
    shapes = {
        "cifar10": ("img", "label", "test", 32),
        "cifar100": ("img", "fine_label", "test", 32),
        "tiny-imagenet": ("image", "label", "valid", 64),
    }

    def load_dataset(repo, config, **options):
        image, label, split, side = shapes[repo.partition("/")[2]]
        path = write_parquet(
            tmp_path / f"{repo}.parquet", {image: [noise(size=(side, side))] * 2, label: [0, 1]}, {label: ["a", "b"]}
        )
        return real("parquet", data_files={"train": str(path), split: str(path)})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    cli(
        "study",
        f"studies/{name}",
        "--max_steps",
        1,
        "--seeds",
        0,
        "--save_strategy",
        "no",
        "--output_dir",
        tmp_path / "out",
    )
    rows = table(tmp_path / "out/summary.csv")
    assert len(rows) == count
    assert all(row["min_mad_mean"] for row in rows)
    assert all(row["seeds"] == "1" for row in table(tmp_path / "out/effects.csv"))


def test_a_study_in_pieces_ends_with_the_weights_of_one_that_never_paused(study, tmp_path, blank_plots):
    text = "recipe: tiny.yaml\nset: {max_steps: 3, locality_images: 4}\ngrid: {pooling: [mean]}"
    study("whole", text=text)
    for step in (1, 2):
        shown = study("pieces", "--pause_after_minutes", 1e-6, text=text)
        assert f"saved at step {step} of 3" in shown
        assert "1 of the runs unfinished" in shown
    assert "Paused" not in study("pieces", "--pause_after_minutes", 1e-6, text=text)
    assert_same_weights(*(tmp_path / name / "pooling=mean/seed-0" for name in ("whole", "pieces")))
    [row] = table(tmp_path / "pieces/summary.csv")
    assert 0 < float(row["min_raw_mad_mean"]) < float(row["min_mad_mean"])
    assert "| min_raw_mad | on itself | on prefix |" in (tmp_path / "pieces/summary.md").read_text()


@pytest.mark.slow
def test_runs_in_parallel_equal_runs_in_turn(study, tmp_path, blank_plots):
    text = "recipe: tiny.yaml\nset: {max_steps: 2}\ngrid: {pooling: [mean, cls]}"
    study("in-turn", text=text)
    study("together", "--parallel", 2, text=text)
    for run in ("pooling=mean/seed-0", "pooling=cls/seed-0"):
        assert_same_weights(tmp_path / "in-turn" / run, tmp_path / "together" / run, atol=1e-5)


@pytest.mark.slow
def test_ctrl_c_lets_parallel_runs_save_where_terminate_kills_as_on_windows(study, tmp_path, monkeypatch):
    monkeypatch.setattr(BaseProcess, "terminate", BaseProcess.kill)
    run = tmp_path / "out/pooling=mean/seed-0"
    has_ended = threading.Event()

    def press_ctrl_c_after_the_first_checkpoint():
        while not has_ended.wait(0.02):
            if (run / "checkpoint-200").exists():
                signal.raise_signal(signal.SIGINT)
                return

    threading.Thread(target=press_ctrl_c_after_the_first_checkpoint, daemon=True).start()
    keys = "{max_steps: 5000, save_steps: 200, eval_strategy: no, locality_images: 0}"
    text = f"recipe: tiny.yaml\nset: {keys}\ngrid: {{pooling: [mean]}}"
    try:
        assert "Stopped by SIGINT" in study("out", "--parallel", 2, text=text, status=130)
    finally:
        has_ended.set()
    assert max(int(path.name.removeprefix("checkpoint-")) for path in run.glob("checkpoint-*")) > 200
    assert not (run / "all_results.json").exists()


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    write_recipe(tmp_path, "data: demo:digits\n")
    # So many recipes do not fit in the pipe that a new process reads its arguments from.
    (tmp_path / "study.yaml").write_text(f"recipe: tiny.yaml\nseeds: {list(range(30))}\ngrid: {{pooling: [mean]}}")
    (tmp_path / "script.py").write_text(
        "import modeling_locality as ml\ntry:\n    ml.study('study.yaml', parallel=2)\n"
        "except ml.UserError as error:\n    print(error)\n"
    )
    printed = processes.run(sys.executable, "script.py", cwd=tmp_path, env={"PYTHONPATH": str(processes.ROOT)})
    assert printed.count('under `if __name__ == "__main__":`') == 1
    assert "Traceback" not in printed


def test_a_study_scores_its_runs_features_once(blank_plots, study, tmp_path):
    study("out")
    text = GRID + "evaluate: {protocol: collage, max_eval_samples: 8}\n"
    printed = study("out", text=text)
    scores = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("pooling=cls/*/collage/results.json")]
    assert [each["samples"] for each in scores] == [8, 8]
    row = table(tmp_path / "out/summary.csv")[0]
    for name in ("mean_iou", "single_mean_iou"):
        assert float(row[f"collage_{name}_mean"]) == pytest.approx((scores[0][name] + scores[1][name]) / 2)
    assert printed.count("Scoring ") == 4
    assert "Scoring " not in study("out", text=text)
    assert "Minus pooling=cls (95% interval)" in (tmp_path / "out/summary.md").read_text()


@pytest.mark.parametrize(("written", "message"), [("colage", "collage"), ("{protocol: knn, size: 3}", "`size`")])
def test_a_wrong_evaluation_is_refused_before_training(study, tmp_path, written, message):
    assert message in study("out", text=f"{GRID}evaluate: {written}\n", status=2)
    assert not (tmp_path / "out/pooling=cls").exists()


def test_a_differences_interval_is_students():
    def outcome(*values):
        return Outcome(None, {seed: {"eval_accuracy": value} for seed, value in enumerate(values)})

    outcomes = [outcome(0.5, 0.52, 0.57), outcome(0.6, 0.61), outcome(0.7)]
    change, margin = difference(outcomes, outcomes[1], "accuracy")
    expected = ttest_ind([0.6, 0.61], [0.5, 0.52, 0.57]).confidence_interval()
    assert (change - margin, change + margin) == pytest.approx(tuple(expected))
    one_seed = (0.17, margin * (4 / 3) ** 0.5 / (5 / 6) ** 0.5)
    assert difference(outcomes, outcomes[2], "accuracy") == pytest.approx(one_seed)
    assert difference([outcome(0.5), outcomes[2]], outcomes[2], "accuracy") is None
