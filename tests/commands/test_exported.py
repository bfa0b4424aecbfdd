"""Predicting and scoring from an export, in float and in int8."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import modeling_locality as ml
from modeling_locality.backbones.quantization import rounding_errors
from modeling_locality.core.progress import read_ahead
from tests.support.files import class_folders, mask_folders, noise, read_json, write_image, write_recipe
from tests.support.models import SEGMENTER, save, tiny

pytestmark = pytest.mark.slow


def nodes(graph, op_type):
    return [node.name.partition("/")[0] for node in onnx.load(graph).graph.node if node.op_type == op_type]


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("segmenter")
    processor = ml.LocalityImageProcessor(do_resize=False, tile_size=[48, 64])
    save(tiny(SEGMENTER, segmentation_head="guided"), root / "model", processor)
    ml.export(root / "model", root / "exported")
    return root


def test_an_export_writes_the_checkpoints_files(cli, segmenter, tmp_path):
    write_image(tmp_path / "photos/small.png", noise(0))
    write_image(
        tmp_path / "photos/tiled.png", np.random.default_rng(0).integers(256, size=(300, 290, 3), dtype="uint8")
    )
    for name in ("model", "exported"):
        cli("predict", segmenter / name, tmp_path / "photos", "--output_dir", tmp_path / name, "--save_confidence")
    files = [
        sorted(path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*"))
        for name in ("model", "exported")
    ]
    assert files[0] == files[1]
    pairs = zip(
        *(ml.predict(segmenter / name, tmp_path / "photos") for name in ("model", "exported/model.onnx")), strict=True
    )
    for expected, actual in pairs:
        assert np.mean(expected.mask == actual.mask) > 0.999
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)
    described = read_json(segmenter / "exported/export.json")
    assert described["tiling"] == {"max_pixels": 4608 * 16, "size": [48, 64], "overlap": 0.25}
    assert str(segmenter) not in json.dumps(described)


def test_an_export_scores_as_its_checkpoint(segmenter, tmp_path):
    models = [segmenter / "model", segmenter / "exported"]
    first, second = ml.evaluate(models, mask_folders(tmp_path / "data"), input_size=24, average_flips=True)["models"]
    assert second["mean_iou"] == pytest.approx(first["mean_iou"], abs=1e-3)


def test_the_graph_has_only_standard_operators_and_attends_head_by_head(segmenter):
    graph = segmenter / "exported/model.onnx"
    assert {node.domain for node in onnx.load(graph).graph.node} == {""}
    assert nodes(graph, "Softmax") == 2 * ["vit.layers.0.attention"] + 2 * ["vit.layers.1.attention"]


def test_int8_is_compared_without_data_and_names_its_float_layers_truly(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "modeling_locality.backbones.quantization.rounding_errors",
        lambda *arguments: rounding_errors(*arguments) | {"classifier": 1.0},  # its node is a Gemm
    )
    graph = ml.export(tiny(num_hidden_layers=1), tmp_path, quantize="int8")
    described = read_json(tmp_path / "export.json")
    assert described["float_layers"] == ["classifier"]
    assert "classifier" not in nodes(graph, "MatMulInteger") and len(nodes(graph, "MatMulInteger")) == 6
    assert 0.99 < described["comparison"]["int8"]["score"] < described["comparison"]["float"]["score"]
    assert {node.domain for node in onnx.load(graph).graph.node} == {""}


def test_what_an_export_cannot_do_is_named(cli, segmenter, tmp_path):
    exported = shutil.copytree(segmenter / "exported", tmp_path / "exported")
    predict = ["predict", exported, write_image(tmp_path / "a.png"), "--output_dir", tmp_path / "out"]
    assert "is an ONNX export" in cli("analyze", exported, "--output_dir", tmp_path / "out", status=2)
    assert "Leave out" in cli(*predict, "--bf16", status=2)
    (exported / "model.onnx").write_bytes(b"cut short")
    assert "Cannot load" in cli(*predict, status=2)
    record = read_json(exported / "export.json")
    del record["config"]
    (exported / "export.json").write_text(json.dumps(record))
    assert "Export it again" in cli(*predict, status=2)


def test_int8_is_scored_on_the_runs_holdout(blank_plots, cli, tmp_path, monkeypatch):
    data = class_folders(tmp_path / "data", train=60) / "train"
    run = ml.train(write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", max_steps=20)
    monkeypatch.setattr("modeling_locality.commands.export._time", lambda *_: [0.1, 0.1])
    printed = cli("export", run.folder, "--quantize", "int8", "--data", data, "--output_dir", tmp_path / "out")
    assert "int8 wins no time" in printed
    assert printed.count("ms per image") == 2
    comparison = read_json(tmp_path / "out/export.json")["comparison"]
    assert comparison["float"]["score"] == pytest.approx(run.results["eval_accuracy"])
    scores = ml.evaluate(tmp_path / "out", data, output_dir=tmp_path / "scored")
    assert (scores["samples"], scores["accuracy"]) == (run.results["eval_samples"], comparison["int8"]["score"])
    alone, together = (next(ml.predict(tmp_path / "out", images)) for images in ([noise(0)], [noise(0), noise(1)]))
    assert alone.scores == together.scores


def with_outlier(model):
    """Give the register a huge activation in the first block's MLP, from a direction that it alone has."""
    layer = model.layers[0]
    with torch.no_grad():
        model.embeddings.register_tokens[..., 0] = 1e3
        layer.mlp.fc1.weight[0] = 0
        layer.mlp.fc1.weight[0, 0] = 1e4 / layer.layernorm_after.weight[0]
        layer.mlp.fc1.bias[0] = -3.7e4 - layer.mlp.fc1.weight[0, 0] * layer.layernorm_after.bias[0]
    return model


def test_the_layer_that_carries_an_outlier_stays_in_float(tmp_path, caplog, monkeypatch):
    model = with_outlier(tiny(ml.LocalityViTModel, num_register_tokens=1, num_hidden_layers=1))
    errors = rounding_errors(model, torch.randn(2, 3, 16, 16))
    assert max(errors, key=errors.get) == "layers.0.mlp.fc2"
    monkeypatch.setattr("modeling_locality.commands.export.MAX_LOSS", 0)
    graph = ml.export(model, tmp_path, quantize="int8", data=[noise(0), noise(1)])
    described = read_json(tmp_path / "export.json")
    assert described["float_layers"] == ["layers.0.mlp.fc2"]
    assert "layers.0.mlp.fc2" in nodes(graph, "MatMul")
    assert len(nodes(graph, "MatMulInteger")) == 5
    assert 0.99 < described["comparison"]["int8"]["score"] < 1
    assert "int8 loses" in caplog.text
    with pytest.raises(ml.UserError, match="no classifier or segmentation head"):
        ml.predict(tmp_path, noise(0))


def test_an_export_merges_tokens_as_predict_does(segmenter, tmp_path):
    ml.export(segmenter / "model", tmp_path, merge_tokens=0.5)
    photo = np.random.default_rng(0).integers(256, size=(37, 50, 3), dtype="uint8")
    expected = next(ml.predict(segmenter / "model", photo, merge_tokens=0.5))
    np.testing.assert_allclose(next(ml.predict(tmp_path, photo)).confidence, expected.confidence, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize", "int4"], "int8"),
        (["--data", "no/such/folder"], "no/such/folder"),
        (["--eval_split", "test"], "not given"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_export(cli, segmenter, tmp_path, monkeypatch, flags, message):
    monkeypatch.delattr("torch.onnx.export")
    assert message in cli("export", segmenter / "model", "--output_dir", tmp_path, *flags, status=2)


def test_reading_ahead_raises_an_error_in_its_turn():
    results = read_ahead(1 / number for number in (1, 2, 0))
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)
