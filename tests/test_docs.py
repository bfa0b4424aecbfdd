import re
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainingArguments, pipeline

import modeling_locality
from docs.rebuild import generated_files
from docs.result_tables import transfer_table
from modeling_locality.analysis.protocols.options import EvaluationOptions
from modeling_locality.commands.convert import ConvertOptions
from modeling_locality.commands.recipes.keys import recipe_keys
from modeling_locality.commands.studies.plan import Study
from modeling_locality.core.options import keys_of
from modeling_locality.core.storage import write_record
from modeling_locality.models import MODEL_TYPES
from modeling_locality.tasks.registry import TASKS
from modeling_locality.tasks.task import PredictionOptions
from tests.support.files import read_json
from tests.support.processes import ROOT
from tests.support.tutorial import tutorial_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_has_every_key_and_public_name():
    keys = {name: key for task in TASKS for kind in MODEL_TYPES for name, key in recipe_keys(task, kind).items()}
    names = [name for name, key in keys.items() if key.owner is not TrainingArguments] + modeling_locality.__all__
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in names if f"`{name}`" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_tables_and_the_notebook_are_up_to_date():
    stale = [path.name for path, text in generated_files().items() if text != path.read_text()]
    assert not stale, "Run `python -m docs.rebuild`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_in_the_manual_exists(page):
    source = "".join(path.read_text() for path in (ROOT / "modeling_locality/commands/cli").glob("*.py"))
    owners = (ConvertOptions, EvaluationOptions, PredictionOptions)
    known = {name for task in TASKS for name in recipe_keys(task)} | {name for each in owners for name in keys_of(each)}
    known |= {*re.findall(r'flag\(\s*"(\w+)"', source), "seeds", "help"}
    # These are flags of accelerate, of TensorBoard and of the benchmarks.
    others = {"config_file", "num_processes", "cpu", "logdir", "minutes", "sides", "cpu_time"}
    assert set(re.findall(r"(?<![-\w])--([a-z]\w+)", page.read_text())) - known - others == set()


@pytest.mark.slow
def test_the_tutorials_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(tutorial_script(tmp_path), names)
    assert names["checked"]["splits"] == {"train": 5}
    assert "eval_mean_iou" not in names["first"].results
    assert len(list((tmp_path / "labelled").glob("*.json"))) == 10
    assert names["second"].results["eval_samples"] == 1  # a fifth of the five that are not uncorrected guesses
    assert read_json(tmp_path / "exported/export.json")["class_names"] == ["background", "lamp"]


def test_transfer_scores_count_only_runs_that_have_both(tmp_path):
    for seed, (hummingbird, probe) in enumerate([(0.2, 0.5), (0.4, 0.5), (0.9, None)]):
        write_record(tmp_path / f"plain/seed-{seed}/hummingbird/results.json", {"mean_iou": hummingbird})
        if probe:
            write_record(tmp_path / f"plain/seed-{seed}/probe/all_results.json", {"eval_mean_iou": probe})
    table = transfer_table(Study.load("studies/cpu-architecture"), tmp_path)
    assert table[1:] == [["plain", "2", "30.00 ± 14.14", "50.00 ± 0.00"]]


@pytest.mark.slow
@pytest.mark.download
def test_the_python_snippets_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("train", "quickstart", "--num_train_epochs", 1)
    snippets = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
    del snippets[ROOT / "docs/tutorial.md"], snippets[ROOT / "docs/finetune.md"]  # they need data
    for page, blocks in snippets.items():
        exec(compile("\n".join(blocks), page.name, "exec"), {})
    assert (tmp_path / "runs/python/model.safetensors").exists()
    assert (tmp_path / "reports/quickstart/report.html").exists()


@pytest.mark.slow
@pytest.mark.download
def test_the_fine_tuning_script_does_the_whole_path(shared, tmp_path, monkeypatch, request):
    [script] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/finetune.md").read_text(), re.DOTALL)
    assert len(script.splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "masks"):
        shutil.copytree(shared / "data/coffee-leaves" / name, name)
    training, pushing = script.rstrip().rsplit("\n", 1)
    names = {}
    exec(training, names)
    hub = request.getfixturevalue("hub")  # only now, since the model comes from the real one
    exec(pushing, names)

    [events] = Path("runs/classifier").rglob("events.*")
    log = EventAccumulator(str(events)).Reload()
    for figure in ("mad", "entropy", "outlier_fraction", "bias_strength"):
        curves = [[point.value for point in log.Scalars(f"eval/block_{block}/{figure}")] for block in range(1, 13)]
        assert [len(curve) for curve in curves] == [3] * 12
    print("Strength:", [round(curve[-1], 2) for curve in curves], log.Scalars("eval/accuracy"))
    assert sum(curve[-1] for curve in curves) / 12 > 0.1

    photos = names["data"]["val"]
    expected = torch.tensor(names["trainer"].predict(photos).predictions).softmax(1).max(1)
    found = [best for best, *_ in pipeline("image-classification", "runs/classifier")(list(photos["image"]))]
    assert [best["label"] for best in found] == [names["names"][index] for index in expected.indices]
    assert [best["score"] for best in found] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert pipeline("image-segmentation", "runs/segmenter")(photos[0]["image"])[0]["mask"].size == (512, 256)
    card = hub.files("USER/leaves")["README.md"].decode()
    assert all(word in card for word in (names["source"], "Gaussian", "PRR", "CutMix", "egisters"))
