import re

import numpy as np
import onnxruntime
import pytest
import torch

import modeling_locality as ml
from tests.support.files import read_json, write_image
from tests.support.models import LOCAT, SEGMENTER, save, tiny
from tests.support.processes import ROOT

CLASSIFIER = ml.LocalityViTForImageClassification
WITH_REGISTERS = {**LOCAT, "num_register_tokens": 2}
MODELS = {
    "classifier": (CLASSIFIER, WITH_REGISTERS | {"interpolate_antialias": True}),
    "jumbo-rope": (CLASSIFIER, {"num_jumbo_tokens": 2, "position_embedding_type": "rope"}),
    "encoder": (ml.LocalityViTModel, {"num_register_tokens": 1, "register_neurons": [[0, 1], [0, 5]]}),
    "siglip": (CLASSIFIER, {"use_cls_token": False, "pooling": "attention", "use_qk_norm": True}),
    "readout": (SEGMENTER, {"readout_smoothing": 0.7, "position_embedding_type": "axial_rope"}),
    **{
        head: (SEGMENTER, WITH_REGISTERS | {"segmentation_head": head})
        for head in ("linear", "mlp", "multiscale", "guided")
    },
}


def check_the_manuals_example(folder):
    photo, names = write_image(folder / "street.jpg"), {}
    code = re.search(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    exec(code.replace('"exported/', f'"{folder}/out/').replace('"street.jpg"', repr(str(photo))), names)
    assert np.array_equal(names["mask"], next(ml.predict(folder / "model", photo)).mask)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_graph_is_the_model_at_any_size(tmp_path, name):
    model_class, options = MODELS[name]
    model = tiny(model_class, num_hidden_layers=1, **options)
    session = onnxruntime.InferenceSession(ml.export(save(model, tmp_path / "model"), tmp_path / "out"))
    for shape in ((1, 3, 16, 16), (5, 3, 41, 18), (2, 3, 9, 63), (1, 3, 32, 48)):
        pixels = torch.randn(shape)
        (actual,) = session.run(
            ["last_hidden_state" if name == "encoder" else "logits"], {"pixel_values": pixels.numpy()}
        )
        np.testing.assert_allclose(actual, model(pixels)[0].detach(), atol=1e-3, rtol=0)
    if name == "guided":
        check_the_manuals_example(tmp_path)
    described = read_json(tmp_path / "out/export.json")
    assert described["class_names"] == (None if name == "encoder" else ["LABEL_0", "LABEL_1", "LABEL_2"])
    assert described["preprocessing"]["mean"] == pytest.approx([123.675, 116.28, 103.53])


def test_swin_is_refused_by_name(cli, tmp_path):
    config = ml.LocalitySwinConfig(image_size=16, embed_dim=8, depths=[1], num_heads=[1])
    source = save(ml.LocalitySwinModel(config), tmp_path / "swin")
    assert "Swin cannot be exported" in cli("export", source, "--output_dir", tmp_path / "out", status=2)


@pytest.mark.slow
def test_a_graph_that_differs_is_not_kept(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "modeling_locality.models.positions.bicubic_weights",
        lambda old, new, *_: torch.ones(new, old),
    )
    source = save(tiny(interpolate_antialias=True, num_hidden_layers=1), tmp_path / "model")
    assert "differs from the model" in cli("export", source, "--output_dir", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_graph_names_no_local_file(tmp_path):
    graph = ml.export(tiny(num_hidden_layers=1, **LOCAT), tmp_path).read_bytes()
    for trace in (str(ROOT), "site-packages", '.py"'):
        assert trace.encode() not in graph


@pytest.mark.slow
def test_a_large_models_weights_are_kept_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    model = tiny(num_hidden_layers=1)
    ml.export(model, tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert (moved / "model.onnx.data").stat().st_size > 0
    assert str(tmp_path).encode() not in (moved / "model.onnx").read_bytes()
    pixels = torch.randn(1, 3, 16, 16)
    [logits] = onnxruntime.InferenceSession(moved / "model.onnx").run(None, {"pixel_values": pixels.numpy()})
    np.testing.assert_allclose(logits, model(pixels).logits.detach(), atol=1e-3, rtol=0)

    monkeypatch.undo()
    ml.export(model, moved)
    assert not (moved / "model.onnx.data").exists()
