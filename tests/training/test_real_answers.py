"""Answers that the real Hub gives, from the stand-in."""

import re
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import ModelCard, snapshot_download
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import modeling_locality as ml
from modeling_locality import CutMixCollator, LocalityTrainer
from tests.support.files import TINY_DINO, class_folders, noise, write_parquet, write_recipe
from tests.support.models import save, tiny
from tests.support.processes import run

LIMIT_LEFT = {"RateLimit": '"api";r=400;t=290'}


@pytest.fixture
def push(cli, hub, tmp_path):
    folder = save(tiny(), tmp_path / "model")
    return lambda *flags, status=0: cli("push", folder, "user/name", *flags, status=status)


@pytest.fixture
def train(cli, hub, tmp_path):
    flags = ("--data", class_folders(tmp_path / "data", 6, 3), "--output_dir", tmp_path / "run")
    command = ("train", write_recipe(tmp_path), *flags, "--push_to_hub", "--hub_model_id", "user/name")
    return lambda *flags, status=0: cli(*command, *flags, status=status)


def test_a_push_survives_rate_limits_and_outages_and_waits_as_told(hub, push):
    hub.commits["user/name"] = [{"README.md": b"Written on the Hub."}]
    hub.outages = {
        "/repos/create": [(503, LIMIT_LEFT)],
        "README.md": [(502, {"Retry_After": 3})],
        "/validate-yaml": [(500, {})],
        "/commit/": [(429, {"Retry_After": 17}), (429, {"RateLimit": '"api";r=0;t=55'}), (503, {})],
    }
    push()
    assert hub.waits == [1, 3, 2, 17, 55, 16]
    assert len(hub.commits["user/name"]) == 2
    assert "model.safetensors" in hub.files("user/name")
    assert b"Written on the Hub." in hub.files("user/name")["README.md"]


@pytest.mark.parametrize("answers", [[(503, {})] * 20, [(429, {"Retry_After": 86400})], [(403, {})]])
def test_a_hub_that_stays_down_ends_in_a_message(hub, push, answers):
    hub.outages = {"/commit/": list(answers)}
    assert "Could not push" in push(status=1)
    assert sum(hub.waits) <= 3600
    assert not hub.commits["user/name"]


@pytest.mark.parametrize(("path", "waits"), [("/storage/", []), ("/objects/batch", []), ("/validate-yaml", [1, 2])])
def test_a_gateways_page_is_retried_by_the_client_or_else_by_us(hub, push, tmp_path, path, waits):
    hub.outages = {path: [(502, {})] * 2}
    push()
    assert hub.waits == waits
    assert hub.files("user/name")["model.safetensors"] == (tmp_path / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("path", ["/repos/create", "/api/models/user/name", "README.md", "/storage/", "/commit/"])
def test_a_stalled_request_is_given_up_and_sent_again(hub, push, monkeypatch, path):
    monkeypatch.setattr("modeling_locality.training.hub.retrying.STALL_SECONDS", 1)
    hub.stalls = {path: 1}
    push("--private")
    assert hub.stalls == {path: 0}
    assert "model.safetensors" in hub.files("user/name")


@pytest.mark.slow
def test_xets_refusal_is_not_retried_and_keeps_its_reason(hub, tmp_path):
    hub.xet_refusal = "Private repository storage limit reached"
    env = hub.environment(tmp_path / "home") | {"HF_HUB_DISABLE_XET": "0"}
    command = (sys.executable, "-m", "modeling_locality", "push", save(tiny(), tmp_path / "model"), "user/name")
    printed = run(*command, env=env, status=1)
    assert hub.xet_refusal in printed
    assert "Trying again" not in printed


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.parametrize(("path", "status"), [("/commit/", 400), ("/storage/", 403)])
def test_a_refused_push_during_training_only_warns(hub, train, path, status):
    hub.outages = {path: [(status, {})]}
    assert "Could not push" in train()
    [tree] = hub.commits["user/name"]
    assert "all_results.json" in tree


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.parametrize("kind", ["plain", "lora", "dino"])
def test_a_run_resumes_from_its_pushed_checkpoint(hub, train, tmp_path, kind):
    lora = ("--model", save(tiny(), tmp_path / "base"), "--trainable", "lora", "--lora_rank", 2)
    flags = ("--max_steps", 4, "--save_strategy", "steps", "--save_steps", 2, "--hub_strategy", "checkpoint")
    flags += {"plain": (), "lora": lora, "dino": TINY_DINO}[kind]
    train(*flags)
    del hub.commits["user/name"][1:]
    for content in hub.files("user/name").values():
        assert tmp_path.name.encode() not in content
        assert b"hf_secret" not in content

    (tmp_path / "run").rename(tmp_path / "whole")
    snapshot_download("user/name", allow_patterns="last-checkpoint/*", local_dir=tmp_path / "download")
    shutil.copytree(tmp_path / "download/last-checkpoint", tmp_path / "run/checkpoint-2")
    for name in ("run.json", "recipe.yaml"):
        shutil.copy(tmp_path / "whole" / name, tmp_path / "run")
    train(*flags)
    assert b"checkpoint at step 4" in hub.commits["user/name"][1]["README.md"]  # a fresh start would push step 2
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("run", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_trainer_resumes_from_the_downloaded_folder(hub, tmp_path):
    rows = [{"image": noise(seed), "label": seed % 2} for seed in range(8)]

    def trainer(name, **settings):
        args = TrainingArguments(tmp_path / name, max_steps=4, save_steps=2, disable_tqdm=True, **settings)
        return LocalityTrainer(tiny(), args, data_collator=CutMixCollator(3), train_dataset=rows)

    whole = trainer("whole", push_to_hub=True, hub_model_id="user/name", hub_strategy="all_checkpoints")
    whole.train()
    snapshot_download("user/name", local_dir=tmp_path / "download")
    resumed = trainer("resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "download/checkpoint-2"))
    assert not (tmp_path / "resumed/checkpoint-2").exists()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("older_modules", [0, 21])
def test_a_push_sends_exactly_the_checkpoints_own_code(hub, push, tmp_path, older_modules):
    folder = tmp_path / "model"
    importer = folder / "modeling_locality_vit.py"
    for index in range(older_modules):  # earlier releases saved modules that this one lacks, imported indirectly
        importer.write_text(f"{importer.read_text()}\nfrom .older_{index} import name\n")
        importer = folder / f"older_{index}.py"
        importer.write_text("name = 1\n")
    code = {path.name: path.read_bytes() for path in folder.glob("*.py")}
    (folder / "my_script.py").write_text("private")
    push()
    assert code
    assert {path: content for path, content in hub.files("user/name").items() if path.endswith(".py")} == code


@pytest.mark.parametrize(("flags", "commits"), [((), 2), (("--hub_strategy", "end"), 1), (("--hub_always_push",), 7)])
def test_a_run_does_not_commit_every_epoch(hub, train, flags, commits):
    train("--num_train_epochs", 6, *flags)
    assert len(hub.commits["user/name"]) == commits


def test_private_refuses_a_public_repository_before_any_work(hub, push, train, tmp_path):
    hub.commits["user/name"] = []
    assert "is public" in push("--private", status=2)
    assert "is public" in train("--hub_private_repo", status=2)
    assert not [path for _, path in hub.requests if "upload" in path]
    assert not any(tmp_path.glob("run/checkpoint-*"))
    del hub.commits["user/name"]
    push("--private")
    push("--private")
    assert hub.private["user/name"]
    assert hub.commits["user/name"]


@pytest.mark.skipif(huggingface_hub.__version__.startswith("1."), reason="It checks cards only at the real Hub.")
def test_a_wrong_licence_is_named(hub, push, train, tmp_path):
    assert "must be one of" in push("--license", "MIT", status=2)
    assert "must be one of" in train("--license", "MIT", status=2)
    assert not hub.commits
    assert not (tmp_path / "run").exists()
    (tmp_path / "model/README.md").write_text("---\nlicense: mine\n---\n")
    assert "must be one of" in push(status=2)


def test_edits_on_either_side_are_kept_once(hub, push, tmp_path):
    local = tmp_path / "model/README.md"

    def edit_on_hub(old, new):
        files = hub.files("user/name")
        hub.commits["user/name"].append(files | {"README.md": files["README.md"].replace(old, new)})

    def user_text():
        push()
        return ModelCard(hub.files("user/name")["README.md"].decode()).text.rpartition("-->")[2].split()

    local.write_text("One.\n\nTwo.\n\nThree.")
    assert user_text() == ["One.", "Two.", "Three."]
    local.write_text("Uno.\n\nTwo.\n\nThree.")
    edit_on_hub(b"Three.", b"Drei.")
    assert user_text() == user_text() == ["Uno.", "Two.", "Drei."]


@pytest.mark.slow
def test_a_few_images_download_one_split(hub, tmp_path):
    columns = {"image": [noise(seed) for seed in range(4)], "label": [0, 1, 0, 1]}
    body = write_parquet(tmp_path / "rows.parquet", columns, {"label": ["a", "b"]}).read_bytes()
    hub.commits["user/set"] = [
        {f"data/{split}-00000-of-00001.parquet": body for split in ("train", "validation", "test")}
    ]
    code = (
        "import datasets, sys, modeling_locality as ml\n"
        "datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own\n"
        "print(ml.analyze(sys.argv[1], 'user/set', max_images=2))"
    )
    printed = run(sys.executable, "-c", code, save(tiny(), tmp_path / "model"), env=hub.environment(tmp_path / "home"))
    fetched = {path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "parquet" in path}
    assert "2 images" in printed
    assert fetched == {"validation-00000-of-00001.parquet"}


def python_trainer(trainer_class, folder, **settings):
    model = tiny(use_gaussian_bias=True, base_model_name="google/vit")
    rows = [{"image": noise(seed), "label": seed % 2} for seed in range(4)]
    args = TrainingArguments(folder, max_steps=1, eval_strategy="epoch", hub_model_id="user/name", **settings)
    trainer = trainer_class(model, args, train_dataset=rows, eval_dataset=rows)
    CutMixCollator(crop_size=16).attach(trainer)
    trainer.train()
    return trainer


@pytest.mark.parametrize("way", ["trainer", "model", "folder", "LocalityTrainer"])
def test_one_call_gives_a_card_with_the_base_model_and_the_methods(hub, tmp_path, monkeypatch, way):
    monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", hub.url)  # it keeps one client for the process
    trainer = python_trainer(LocalityTrainer if way == "LocalityTrainer" else Trainer, tmp_path / "run")
    if way == "model":
        trainer.model.push_to_hub("user/name")
        files = hub.files("user/name")
        files["README.md"] = files["README.md"].replace(b"\n\n[More Information Needed]", b"\n\nMy own words.", 1)
    else:
        trainer.push_to_hub()
    if way != "LocalityTrainer":
        ml.push({"trainer": trainer, "model": trainer.model, "folder": tmp_path / "run"}[way], "user/name")
    files = hub.files("user/name")
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.pipeline_tag) == ("google/vit", "image-classification")
    assert "It started from [google/vit]" in card.text
    assert "Gaussian attention bias" in card.text
    assert ("CutMix" in card.text) == way.lower().endswith("trainer")
    assert ("My own words." in card.text) == (way == "model")
    assert not re.search("from scratch|more information needed|None images", card.text, re.IGNORECASE)
    assert {"model.safetensors", "preprocessor_config.json", "modeling_locality_vit.py"} <= files.keys()


def test_a_push_that_does_not_block_returns_before_the_commit(hub, tmp_path):
    trainer = python_trainer(LocalityTrainer, tmp_path)
    hub.may_commit.clear()
    future = trainer.push_to_hub(blocking=False, tags="leaves", license="mit", finetuned_from="user/base")
    assert not future.done()
    hub.may_commit.set()
    assert future.result().oid == hub.sha("user/name")
    data = ModelCard(hub.files("user/name")["README.md"].decode()).data
    assert (data.license, data.base_model, "leaves" in data.tags) == ("mit", "user/base", True)
