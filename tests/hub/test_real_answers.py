"""Answers that the real Hub gives, from the stand-in."""

import sys

import pytest
from huggingface_hub import ModelCard

from tests.support.files import class_folders, noise, write_parquet, write_recipe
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
    assert hub.waits == [1, 3, 2, 17, 55, 16] and len(hub.commits["user/name"]) == 2
    assert (
        "model.safetensors" in hub.files("user/name") and b"Written on the Hub." in hub.files("user/name")["README.md"]
    )


@pytest.mark.parametrize("answers", [[(503, {})] * 20, [(429, {"Retry_After": 86400})], [(403, {})]])
def test_a_hub_that_stays_down_ends_in_a_message(hub, push, answers):
    hub.outages = {"/commit/": list(answers)}
    assert "Could not push" in push(status=1) and sum(hub.waits) <= 3600 and not hub.commits["user/name"]


@pytest.mark.parametrize(("flags", "commits"), [((), 2), (("--hub_strategy", "end"), 1), (("--hub_always_push",), 7)])
def test_a_run_does_not_commit_every_epoch(hub, train, flags, commits):
    train("--num_train_epochs", 6, *flags)
    assert len(hub.commits["user/name"]) == commits


def test_private_refuses_a_public_repository_before_any_work(hub, push, train, tmp_path):
    hub.commits["user/name"] = []
    assert "is public" in push("--private", status=2) and "is public" in train("--hub_private_repo", status=2)
    assert not [path for _, path in hub.requests if "upload" in path] and not any(tmp_path.glob("run/checkpoint-*"))
    del hub.commits["user/name"]
    push("--private")
    push("--private")
    assert hub.private["user/name"] and hub.commits["user/name"]


def test_a_wrong_licence_is_named(hub, push, tmp_path):
    assert "Did you mean 'mit'" in push("--license", "MIT", status=2) and not hub.requests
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
    assert "2 images" in printed and fetched == {"validation-00000-of-00001.parquet"}
