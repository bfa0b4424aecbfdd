"""A new task and a new family, added through the two registries alone."""

import csv
import json
from dataclasses import dataclass

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import modeling_locality as ml
from modeling_locality.analysis.protocols.scored import Scored
from modeling_locality.analysis.protocols.scorers import scorer_for
from modeling_locality.backbones.backbone import Backbone
from modeling_locality.backbones.conversion import Head
from modeling_locality.backbones.family import Family
from modeling_locality.backbones.registry import FAMILIES
from modeling_locality.backbones.spec import ModelSpec, rename
from modeling_locality.data.loading import load_labelled
from modeling_locality.metrics.scorer import Scorer
from modeling_locality.reports.card import CardSection
from modeling_locality.tasks.building import build_model
from modeling_locality.tasks.prediction_folder import PredictionWriter, Table
from modeling_locality.tasks.registry import TASKS
from modeling_locality.tasks.task import Setup, SupervisedTask
from modeling_locality.transforms.collator import TaskCollator
from tests.support.files import class_folders, noise, read_json
from tests.support.models import scramble, tiny_processor


class ToyBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8, 1e-6), nn.LayerNorm(8, 1e-6)
        self.q, self.k, self.v, self.o, self.up, self.down = (nn.Linear(8, 8) for _ in range(6))

    def forward(self, tokens):
        query, key, value = (layer(self.first(tokens))[:, None] for layer in (self.q, self.k, self.v))
        tokens = tokens + self.o(F.scaled_dot_product_attention(query, key, value)[:, 0])
        return tokens + self.down(F.gelu(self.up(self.second(tokens))))


class ToyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.zeros(1, 1, 8))
        self.block, self.last = ToyBlock(), nn.LayerNorm(8, 1e-6)

    def forward(self, pixels):
        return self.last(
            self.block(torch.cat([self.token.expand(len(pixels), 1, 8), self.cut(pixels).flatten(2).mT], 1))
        )


class ToyFamily(Family):
    name = "toy"

    def load(self, location, config):
        if config != {"toy": True}:
            return None
        model = ToyNet()
        model.load_state_dict(load_file(f"{location}/toy.safetensors"))
        return model

    def owns(self, model):
        return isinstance(model, ToyNet)

    def image_processor(self, model, location):
        return tiny_processor()

    def backbone(self, model):
        parts = {"encoder": model, "blocks": [model.block], "patch_size": (4, 4), "num_channels": 3}
        return Backbone(**parts, num_prefix=1, has_cls=True, pooled=lambda pixels: model(pixels)[:, 0])

    def spec(self, model):
        rules = [
            *[("^cut", "embeddings.projection"), ("^token", "embeddings.cls_token"), ("^last", "layernorm")],
            *[(r"\.([qkvo])\.", r".attention.\1_proj."), (r"\.up", ".mlp.fc1"), (r"\.down", ".mlp.fc2")],
            *[("first", "layernorm_before"), ("second", "layernorm_after"), ("^block", "layers.0")],
        ]
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        fields = sizes | {"image_size": 16, "patch_size": 4, "position_embedding_type": "none"}
        return ModelSpec(fields=fields, tensors=rename(model.state_dict(), rules))

    def last_hidden_state(self, model, pixel_values):
        return model(pixel_values)


class MeanError:
    def __init__(self):
        self.counts = torch.zeros(2, dtype=torch.float64)

    def compute(self):
        return {"error": float(self.counts[0] / self.counts[1])}


class RednessScorer(Scorer):
    def __init__(self):
        super().__init__()
        self.metric = MeanError()

    def add(self, model, batch):
        errors = (model(batch["pixel_values"]).logits[:, 0] - batch["labels"]).abs()
        self.metric.counts += torch.tensor([errors.sum(), len(errors)])
        self.count(len(errors))


@dataclass
class RednessCollator(TaskCollator):
    channel: int = 0

    processor = tiny_processor()

    def training_batch(self, rows):
        pixel_values = torch.stack([self.preprocessed(row)["pixel_values"] for row in rows])
        return {"pixel_values": pixel_values, "labels": pixel_values[:, self.channel].mean((1, 2))}

    evaluation_batch = training_batch


scorer_for.register(RednessCollator, lambda collator, model: RednessScorer())


@dataclass
class RednessOptions:
    collator: RednessCollator


class RednessTask(SupervisedTask):
    """Regress the mean of one channel."""

    head = Head(auto_class="AutoModelForImageClassification")
    options_class = RednessOptions
    card = CardSection(pipeline_tag="image-classification", purpose="that gauges red", scores={"error": "Mean error"})

    def owns(self, auto_class, config):
        return super().owns(auto_class, config) and config.id2label == {0: "redness"}

    def set_up(self, settings, args):
        model, _ = build_model(settings, self.head, ["redness"], problem_type="regression")
        return Setup(load_labelled(settings.data), model, settings.task.collator)

    @torch.no_grad()
    def evaluate(self, model, processor, data, masks, options):
        scorer = RednessScorer()
        scorer.add(model, RednessCollator().evaluation_batch(list(load_labelled(data).rows["eval"])))
        return Scored(scorer.compute() | {"split": "test"}, self.main_score, [])

    def predict(self, model, processor, rows, options):
        return (model(**processor(row["image"], return_tensors="pt")).logits.item() for row in rows)

    def prediction_writer(self, config, options):
        return RednessWriter()


class RednessWriter(PredictionWriter):
    def __init__(self):
        self.shared_files = [Table("redness.csv", ["file", "redness"])]

    def add(self, prediction, stage, stem):
        self.shared_files[0].rows.append([stem, prediction])


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "redness", RednessTask())
    FAMILIES.append(ToyFamily())
    model = scramble(ToyNet())
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/config.json").write_text(json.dumps({"toy": True}))
    save_file(model.state_dict(), tmp_path / "toy/toy.safetensors")
    yield model
    FAMILIES.pop()


def test_a_toy_family_is_analysed_scored_and_converted(toy, cli, tmp_path):
    pixels = torch.randn(2, 3, 8, 20)
    cli("convert", tmp_path / "toy", "--use_gaussian_bias", "--output_dir", tmp_path / "ours")
    torch.testing.assert_close(ml.LocalityViTModel.from_pretrained(tmp_path / "ours")(pixels)[0], toy(pixels))
    theirs, ours = (ml.analyze(tmp_path / name, pixels).summary["min_mad"] for name in ("toy", "ours"))
    assert theirs == pytest.approx(ours)
    assert ml.evaluate(tmp_path / "toy", class_folders(tmp_path / "data"), protocol="linear")["accuracy"] > 0.9


def test_a_toy_task_trains_the_toy_family_and_is_scored_converted_and_used(toy, cli, tmp_path):
    data, folder = class_folders(tmp_path / "data"), tmp_path / "run"
    (tmp_path / "toy.yaml").write_text("task: redness\nchannel: 0\nlearning_rate: 0.02\nnum_train_epochs: 12\n")
    run = ml.train(tmp_path / "toy.yaml", model=tmp_path / "toy", data=data, output_dir=folder, locality_images=2)
    error = run.results["eval_error"]
    assert error < 0.3 and run.headline["eval_error"] == error  # the best constant is off by 0.68
    assert ModelCard.load(folder / "README.md").data.eval_results[0].metric_name == "Mean error"
    assert "Mean error" in run.report.read_text()

    cli("convert", folder, "--use_gaussian_bias", "--output_dir", tmp_path / "biased")
    assert "that gauges red" in (tmp_path / "biased/README.md").read_text()
    cli("evaluate", tmp_path / "biased", "--data", data, "--output_dir", tmp_path / "scored")
    assert read_json(tmp_path / "scored/results.json")["error"] == pytest.approx(error, abs=1e-5)
    cli("predict", folder, data / "test/red", "--output_dir", tmp_path / "out")
    assert min(float(row["redness"]) for row in csv.DictReader((tmp_path / "out/redness.csv").open())) > 0.5
    assert "applies to redness" in cli("train", "quickstart", "--channel", 1, status=2)
    assert isinstance(next(ml.predict(folder, noise())), float)
