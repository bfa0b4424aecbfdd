"""Pipelines, peft, and class lists as the Hub has them."""

import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainingArguments

import modeling_locality as ml
from tests.support.files import noise, read_json, write_parquet, write_recipe
from tests.support.models import LOCAT, save, tiny
from tests.support.processes import run, run_without_package

PIPELINES = """
import builtins, sys
import modeling_locality
from PIL import Image
from transformers import pipeline

asked = []
builtins.input = lambda question: asked.append(question) or "n"
for task, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    assert pipeline(task, model=folder)(Image.new("RGB", (16, 16)))
    assert not asked, asked
"""


@pytest.mark.slow
def test_pipelines_do_not_ask_about_remote_code(tmp_path):
    classifier, segmenter = (
        save(tiny(), tmp_path / "a"),
        save(tiny(ml.LocalityViTForSemanticSegmentation), tmp_path / "b"),
    )
    pairs = (
        "image-classification",
        classifier,
        "image-feature-extraction",
        classifier,
        "image-segmentation",
        segmenter,
    )
    printed = run(sys.executable, "-c", PIPELINES, *pairs)
    assert "custom code" not in printed
    assert "not supported" not in printed


@pytest.mark.slow
def test_an_old_transformers_is_told_the_minimum(tmp_path):
    code = (
        "import importlib.metadata as data, transformers\n"
        "load, version = transformers.AutoModel.from_pretrained, data.version\n"
        "data.version = lambda name: '5.0.0' if name == 'transformers' else version(name)\n"
        f"load({str(save(tiny(), tmp_path))!r}, trust_remote_code=True)"
    )
    assert "pip install -U transformers" in run_without_package(code, status=1)


def test_lora_on_all_linear_layers_trains_the_gaussian_and_saves_with_a_card(tmp_path):
    plain, pixels = tiny(**LOCAT), torch.randn(2, 3, 16, 16)
    before = plain(pixels).logits
    model = get_peft_model(plain, LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"]))
    torch.testing.assert_close(model(pixels).logits, before)
    rows = [{"image": noise(index), "label": index % 3} for index in range(6)]
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=2, learning_rate=0.1)
    trainer = ml.LocalityTrainer(model, args, ml.CutMixCollator(3, crop_size=16), rows, rows)
    trainer.train()
    adapters = [tensor for name, tensor in model.named_parameters() if "gaussian" in name and "lora_B" in name]
    assert len(adapters) == 4
    assert all(tensor.any() for tensor in adapters)
    for _ in range(2):
        trainer.save_model()
        trainer.create_model_card()
    assert "library_name: peft" in (tmp_path / "README.md").read_text()
    merged = model.eval()(pixels).logits
    torch.testing.assert_close(model.merge_and_unload()(pixels).logits, merged, atol=1e-4, rtol=1e-4)


def test_two_classes_of_one_name_keep_their_ids(tmp_path):
    names = ["crane", "dog", "crane", "eel"]
    columns = {"image": [noise(seed) for seed in range(4)], "label": [0, 1, 2, 3]}
    for split in ("train", "test"):
        write_parquet(tmp_path / f"data/{split}.parquet", columns)
    folder = ml.train(
        write_recipe(tmp_path), data=tmp_path / "data", output_dir=tmp_path / "run", max_steps=1, class_names=names
    ).folder
    assert read_json(folder / "config.json")["label2id"] == {"crane": 0, "dog": 1, "crane (2)": 2, "eel": 3}

    source = tiny(num_labels=4, id2label=dict(enumerate(names)))
    source.classifier.bias.data[2] = 100
    assert ml.evaluate(save(source, tmp_path / "source"), tmp_path / "data")["accuracy"] == 0.25
    config = ml.convert(tmp_path / "source").config
    assert list(config.id2label.values()) == names
    assert sorted(config.label2id.values()) == [0, 1, 2, 3]
