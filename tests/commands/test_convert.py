import shlex

import pytest
import torch

import modeling_locality as ml
from benchmarks.convert import table
from modeling_locality.analysis.protocols.readout_choice import choose_readout
from modeling_locality.backbones.loading import open_backbone
from modeling_locality.data.options import DataOptions, MaskOptions
from tests.support.families import EXAMPLES
from tests.support.files import class_folders, mask_folders, read_json, write_images, write_recipe
from tests.support.models import SEGMENTER, save, tiny
from tests.support.processes import ROOT


@torch.no_grad()
def spoilt_by_its_last_block():
    """Its tokens hold their patch's colour, until the last block drowns that in noise."""
    model = ml.LocalityViTModel(tiny(position_embedding_type="none").config).eval()
    model.embeddings.projection.weight.copy_(torch.randn(16, 3, 1, 1).expand(-1, -1, 4, 4))
    mlp = model.layers[1].mlp
    mlp.fc1.weight.zero_()
    model.layers[1].attention.v_proj.weight.normal_(std=1e3)
    model.layers[1].attention.o_proj.weight.normal_(std=1e3)
    return model


def test_a_better_readout_is_chosen_and_the_printed_command_confirms_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, source = mask_folders(tmp_path / "my data", 12, 8), save(spoilt_by_its_last_block(), tmp_path / "a; b")
    shown = cli("convert", source, "--readout", "auto", "--data", data, "--input_size", 32, "--output_dir", "<c>")
    assert read_json(tmp_path / "<c>/config.json")["readout_blocks"] == [1]
    assert "Chosen" in shown
    command = next(line for line in shown.splitlines() if line.startswith("locality evaluate"))
    assert "Better" in cli(*shlex.split(command)[1:], "--output_dir", "proof")
    first, second = read_json(tmp_path / "proof/results.json")["models"]
    low, high = second["difference_interval"]["mean_iou"]
    assert 0 < low < second["mean_iou"] - first["mean_iou"] < high
    assert second["outcome"] == "better"
    page = (tmp_path / "proof/report.html").read_text()
    assert "Better" in page
    assert "&lt;c&gt;" in page


@torch.no_grad()
def test_the_default_stays_when_nothing_clearly_wins(tmp_path):
    model = spoilt_by_its_last_block()
    model.layers[1].attention.o_proj.weight.zero_()
    config = ml.convert(model, readout="auto", data=mask_folders(tmp_path, 12)).config
    assert (config.readout_blocks, config.readout_smoothing) == (None, 0)


def test_a_models_own_readout_stays_when_nothing_clearly_wins(tmp_path):
    model = ml.convert(spoilt_by_its_last_block(), readout_blocks=[1], readout_smoothing=0.1)
    config = ml.convert(model, readout="auto", data=mask_folders(tmp_path, 12)).config
    assert config.readout_blocks == [1]
    assert config.readout_smoothing == 0.1


@torch.no_grad()
def rescued_by_its_final_norm():
    """Both blocks give the same tokens, with two huge channels that only the final LayerNorm switches off."""
    model = spoilt_by_its_last_block()
    for layer in model.layers:
        layer.attention.o_proj.weight.zero_()
        layer.mlp.fc2.weight.zero_()
    model.layers[0].mlp.fc2.bias[:2] = torch.tensor([1e6, -1e6])
    model.layernorm.weight[:2] = 0
    return model


def test_the_final_norms_gain_is_not_credited_to_a_readout(tmp_path):
    data = DataOptions(data=str(mask_folders(tmp_path, 12)))
    choice = choose_readout(*open_backbone(rescued_by_its_final_norm()), data, MaskOptions(), 32)
    default, *others = choice.candidates
    assert default.mean_iou > 0.8
    assert default.mean_iou > max(other.mean_iou for other in others) - 0.02
    assert choice.winner is None


@pytest.mark.parametrize("saved", [False, True])
def test_hummingbird_gives_a_source_and_its_readout_the_same_norm(saved, tmp_path):
    data = mask_folders(tmp_path / "data", 12, 8)
    source = rescued_by_its_final_norm()
    copy = ml.convert(source, readout_blocks=[1])
    if saved:
        source = save(source, tmp_path / "source")
        copy = save(copy, tmp_path / "copy")
    first, second = ml.evaluate([source, copy], data, protocol="hummingbird")["models"]
    assert first["final_norm"]
    assert second["mean_iou"] == pytest.approx(first["mean_iou"], abs=1e-3)
    assert ml.evaluate(source, data, protocol="hummingbird", final_norm=True)["mean_iou"] == first["mean_iou"]
    alone = ml.evaluate(source, data, protocol="hummingbird")
    assert not alone["final_norm"]
    assert alone["mean_iou"] < first["mean_iou"] - 0.1


@pytest.mark.parametrize("kind", ["readout", "registers"])
def test_the_manual_shows_the_stored_results(kind):
    assert table(kind) in (ROOT / "docs/convert.md").read_text()


def test_choosing_makes_one_pass_over_training_images_only(tmp_path, monkeypatch):
    calls, original = [], ml.LocalityViTModel.forward
    monkeypatch.setattr(
        ml.LocalityViTModel, "forward", lambda *args, **kwargs: calls.append(len(args[1])) or original(*args, **kwargs)
    )
    ml.convert(tiny(), readout="auto", data=mask_folders(tmp_path, train=9, val=5))
    assert sum(calls) == 9


@pytest.mark.parametrize("protocol", [None, "knn"])
def test_a_model_against_itself_has_no_clear_difference(protocol, tmp_path):
    data = class_folders(tmp_path / "data")
    model = save(
        tiny(id2label=dict(enumerate(sorted(path.name for path in (data / "test").iterdir())))), tmp_path / "m"
    )
    first, second = ml.evaluate([model, model], data, protocol=protocol)["models"]
    assert second["outcome"] == "no clear difference"
    assert second["difference_interval"] == {"accuracy": [0, 0]}
    assert first["accuracy_interval"][0] <= first["accuracy"] <= first["accuracy_interval"][1]


@pytest.mark.parametrize(
    ("make", "proof"),
    [(class_folders, "knn --data d"), (mask_folders, "hummingbird --data d"), (None, "hummingbird --data my-masks/")],
)
def test_the_printed_comparison_suits_the_labels_of_the_calibration_photos(make, proof, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / "d") if make else write_images(tmp_path / "d", "a.png", "b.png")
    shown = cli("convert", save(tiny(), tmp_path / "m"), "--test_time_registers", "--data", "d", "--output_dir", "o")
    assert f"locality evaluate m o --protocol {proof}\n" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"readout": "best"}, "`readout` must be"),
        ({"readout": "auto", "data": None}, "go together"),
        ({}, "go together"),
        ({"data": None, "ignore_index": 3}, "`ignore_index` would have no effect"),
        ({"readout": "auto", "readout_smoothing": 1}, "Leave those out"),
        ({"readout": "auto", "max_train_samples": 3}, "at least 8 labelled training images; got 3"),
    ],
)
def test_mistakes_are_named_and_nothing_is_saved(options, message, tmp_path):
    with pytest.raises(ml.UserError, match=message):
        ml.convert(tiny(), output_dir=tmp_path / "out", **{"data": mask_folders(tmp_path / "data"), **options})
    assert not (tmp_path / "out").exists()


def test_swin_has_no_readout(tmp_path):
    with pytest.raises(ml.UserError, match="each stage of Swin"):
        ml.convert(EXAMPLES["Swin"].make(), readout="auto", data=mask_folders(tmp_path))


def test_segmenters_that_ignore_other_pixels_are_not_compared(tmp_path):
    models = [tiny(SEGMENTER), tiny(SEGMENTER, semantic_loss_ignore_index=0)]
    with pytest.raises(ml.UserError, match="ignores other pixels"):
        ml.evaluate([save(model, tmp_path / str(id(model))) for model in models], mask_folders(tmp_path / "data"))


def test_a_model_without_a_run_is_scored_on_the_others_holdout(tmp_path, blank_plots):
    data = class_folders(tmp_path / "data", train=30) / "train"
    run = ml.train(write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", max_steps=1)
    records = ml.evaluate([ml.convert(run.folder), run.folder], data)["models"]
    assert [record["samples"] for record in records] == [3, 3]
