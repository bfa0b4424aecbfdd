"""The real client against a stand-in Hub."""

import re
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, AutoModelForSemanticSegmentation

from tests.support.files import class_folders, mask_folders, noise, write_recipe
from tests.support.processes import run, run_without_package, train_command

pytestmark = pytest.mark.slow


def check_round_trip(hub, tmp_path, folder, auto_class):
    """Follow only the card, in a process without this package, and compare the logits."""
    files = hub.files("user/name")
    snippet = re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1]
    noise(size=(21, 30)).save(tmp_path / "photo.jpg")
    logits = "model.model(**model.image_processor(Image.open('photo.jpg'), return_tensors='pt')).logits"
    code = f"{snippet}\nimport torch\nfrom PIL import Image\ntorch.save({logits}, 'logits.pt')"
    assert "'label'" in run_without_package(code, cwd=tmp_path, env=hub.environment(tmp_path / "reader"))
    inputs = AutoImageProcessor.from_pretrained(folder)(Image.open(tmp_path / "photo.jpg"), return_tensors="pt")
    # The checkpoint's own code computes the Gaussian bias by the plain formula, and this package by a faster path.
    expected = auto_class.from_pretrained(folder)(**inputs).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, atol=1e-5, rtol=0)
    for tree in hub.commits["user/name"]:
        assert not [name for name in tree if name.endswith((".bin", ".html", ".log"))]
        assert not [name for name, body in tree.items() if tmp_path.name.encode() in body or b"hf_secret" in body]


def test_a_classifier_pushed_while_it_trains(hub, tmp_path):
    flags = (
        "--data",
        class_folders(tmp_path / "data"),
        "--use_gaussian_bias",
        "--pooling",
        "prr",
        "--locality_images",
        4,
    )
    pushing = ("--push_to_hub", "--hub_model_id", "user/name", "--hub_strategy", "checkpoint", "--license", "mit")
    command = train_command(write_recipe(tmp_path), *flags, *pushing, "--output_dir", tmp_path / "run")
    run(*command, env=hub.environment(tmp_path / "writer"))
    first, last = hub.commits["user/name"]
    assert ModelCard(last["README.md"].decode()).data.license == "mit"
    assert "locality.png" in last
    assert "checkpoint at step 6" in first["README.md"].decode()
    assert "last-checkpoint/optimizer.pt" in first
    check_round_trip(hub, tmp_path, tmp_path / "run", AutoModelForImageClassification)
    hub.commits["user/name"].append(first)
    check_round_trip(hub, tmp_path, tmp_path / "run/checkpoint-6", AutoModelForImageClassification)


def test_a_segmenter_survives_failed_pushes_and_is_pushed_later(hub, tmp_path):
    folder, env = tmp_path / "run", hub.environment(tmp_path / "writer")
    flags = ("--task", "segmentation", "--segmentation_head", "multiscale", "--data", mask_folders(tmp_path / "data"))
    hub.refuses_commits = True
    command = train_command(
        write_recipe(tmp_path), *flags, "--push_to_hub", "--hub_model_id", "user/name", "--output_dir", folder
    )
    printed = run(*command, env=env, status=1)
    assert "Training goes on" in printed
    assert "error: Could not push" in printed
    assert "Traceback" not in printed
    hub.refuses_commits = False
    hub.commits["user/name"].append({"README.md": b"Written on the Hub."})
    (folder / "notes.log").write_text("private")
    run(sys.executable, "-m", "modeling_locality", "push", folder, "user/name", env=env)
    card = ModelCard(hub.files("user/name")["README.md"].decode())
    assert card.data.license is None
    assert card.data.pipeline_tag == "image-segmentation"
    assert "Written on the Hub." in card.text
    check_round_trip(hub, tmp_path, folder, AutoModelForSemanticSegmentation)
