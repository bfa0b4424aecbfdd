"""`classification/fast`, heat maps, and fine-tuning on a small set."""

import dataclasses
import html
import pickle
import signal

import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

import modeling_locality as ml
from modeling_locality.analysis.protocols.pooled import fit_linear
from modeling_locality.core.storage import write_record
from modeling_locality.tasks.classification.heatmaps import sharpen
from modeling_locality.tasks.classification.novelty import Novelty
from tests.support.files import class_folders, noise, read_json, write_image
from tests.support.models import assert_same_weights, build, save, tiny, tiny_config
from tests.support.processes import at_step, run_without_package, send

pytestmark = pytest.mark.usefixtures("blank_plots", "empty_cache")

COLORS = {"a": None, "rust": (230, 60, 20), "mould": (20, 90, 230)}  # the name of the sound class gives nothing away


def part(seed, name):
    """A grey 48x32 part with a spot of 6x6 anywhere on it, and that spot's mask."""
    rng = np.random.default_rng(seed)
    photo = rng.integers(110, 140, (32, 48, 3), np.uint8)
    mask = np.zeros((32, 48), bool)
    if COLORS[name]:
        top, left = rng.integers((27, 43))
        mask[top : top + 6, left : left + 6] = True
        photo[mask] = COLORS[name]
    return photo, mask


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    for seed in range(36):
        name = list(COLORS)[seed % 3]
        write_image(root / "data" / ("train" if seed < 24 else "val") / name / f"{seed}.png", part(seed, name)[0])
    torch.manual_seed(0)
    # A random backbone keeps a patch's colour only if it has as many features as the patch has values, which is 48.
    source = save(ml.LocalityViTModel(tiny_config(hidden_size=64)), root / "source")
    return {"model": source, "data": root / "data", "bf16": False, "crop_size": [32, 48]}


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast") / "run"
    return ml.train("classification/fast", **keys, max_steps=60, learning_rate=0.05, output_dir=folder)


def flags(keys):
    return ("--model", keys["model"], "--data", keys["data"], "--bf16", "no", "--locality_images", 0)


def test_class_labels_alone_give_maps_of_the_spots(run):
    assert run.results["eval_accuracy"] == 1
    for seed, name in enumerate(COLORS, 100):
        photo, mask = part(seed, name)
        [prediction] = ml.predict(run.folder, [photo])
        heatmap = prediction.heatmap()
        assert prediction.labels == [name]
        assert heatmap.shape == mask.shape
        assert 0 <= heatmap.min() <= heatmap.max() <= 1
        if mask.any():
            assert ((heatmap > 0.4) & mask).sum() / ((heatmap > 0.4) | mask).sum() > 36 / 64  # more than whole patches
        assert all(prediction.heatmap(other).max() < 0.2 for other in COLORS if other != name or not mask.any())


def test_the_report_has_maps_and_the_score_of_guessing(run):
    page = html.unescape(run.report.read_text())
    assert "the heat map of its label" in page
    assert "” scores 33.3%" in page
    assert "guessing" not in page


def test_a_model_that_does_not_beat_the_commonest_class_is_called_so(tmp_path):
    model = tiny(id2label={0: "blue", 1: "green", 2: "red"})
    model.classifier.bias.data = torch.tensor([99.0, 0, 0])
    data = class_folders(tmp_path / "data", test=10)  # four are red, and three blue
    ml.evaluate(save(model, tmp_path / "model"), data, output_dir=tmp_path / "out")
    page = html.unescape((tmp_path / "out/report.html").read_text())
    assert "Always answering “red” scores 40.0%, so the model does no better than guessing" in page
    assert "No better than guessing:" in page


def test_outlines_train_a_segmenter_and_maps_are_saved(cli, run, keys, tmp_path):
    photos = tmp_path / "photos"
    for seed, name in enumerate(COLORS, 100):
        write_image(photos / f"{name}.png", part(seed, name)[0])
    cli("predict", run.folder, photos, "--output_dir", tmp_path / "out", "--save_heatmaps", "--format", "labelme")
    assert Image.open(tmp_path / "out/heatmaps/rust.jpg").size == (48, 32)
    assert read_json(tmp_path / "out/labelme/a.json")["shapes"] == []
    shape = read_json(tmp_path / "out/labelme/rust.json")["shapes"][0]  # the largest
    rows, columns = np.nonzero(part(101, "rust")[1])
    assert shape["label"] == "rust"
    outline = shapely.Polygon(shape["points"])
    assert shapely.contains_xy(outline, columns + 0.5, rows + 0.5).all()
    assert outline.area < 2 * len(rows)

    ml.predict(run.folder, photos).save(tmp_path / "coco", format="coco")
    assert {each["category_id"] for each in read_json(tmp_path / "coco/annotations.json")["annotations"]} == {3, 4}
    small = {"max_steps": 1, "holdout_fraction": 0, "crop_size": 16, "input_size": None, "locality_images": 0}
    trained = ml.train(
        "segmentation/fast", model=run.folder, data=tmp_path / "out/labelme", output_dir=tmp_path / "masks", **small
    )
    assert {"background", "rust", "mould"} <= read_json(trained.folder / "config.json")["label2id"].keys()


@pytest.mark.slow
def test_remote_code_and_the_export_give_the_same_maps(run, tmp_path):
    photo = write_image(tmp_path / "photo.png", part(101, "rust")[0])
    [expected] = ml.predict(run.folder, photo)
    [exported] = ml.predict(ml.export(run.folder, tmp_path / "onnx").parent, photo)
    np.testing.assert_allclose(exported.heatmap(), expected.heatmap(), atol=1e-3)
    printed = run_without_package(f"""
from transformers import pipeline
pipe = pipeline("image-classification", "{run.folder}", trust_remote_code=True)
maps = pipe.model(**pipe.image_processor("{photo}", return_tensors="pt")).heatmaps
print(pipe("{photo}")[0]["label"], tuple(maps.shape), bool(maps.max() > 0.5))""")
    assert "rust (1, 3, 8, 12) True" in printed
    assert read_json(run.folder / "config.json")["format_version"] == 3


def test_a_cut_run_ends_the_same(cli, keys, tmp_path, monkeypatch):
    command = ("train", "classification/fast", *flags(keys), "--max_steps", 6, "--check_data", "no", "--output_dir")
    printed = cli(*command, tmp_path / "whole")
    assert "each whole photo at 48x32" in printed
    assert "The class “a” looks like photos without a defect" in printed
    at_step(monkeypatch, 2, send(signal.SIGTERM))
    cli(*command, tmp_path / "cut", status=143)
    cli(*command, tmp_path / "cut")
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_time_budget_leaves_photos_out_and_says_so(cli, keys, tmp_path):
    printed = cli("train", "classification/fast", *flags(keys), "--max_minutes", 1e-6, "--output_dir", tmp_path)
    assert "used 6 of the 24 training images" in printed


@pytest.mark.parametrize(
    ("recipe", "given", "message"),
    [
        ("fast", ("--trainable", "all"), "`trainable: head`"),
        ("fast", ("--normal_class", "rusty"), "rust"),
        ("finetune", ("--normal_class", "a"), "classification/fast"),
        ("finetune", ("--crop_scale", "0.5,1"), "`whole_photo`"),
        ("finetune", ("--eval_crop_ratio", 0.9), "--whole_photo false"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, keys, tmp_path, recipe, given, message):
    assert message in cli("train", f"classification/{recipe}", *flags(keys), *given, "--output_dir", tmp_path, status=2)


@pytest.mark.parametrize("shift", ["in one patch", "everywhere"])
def test_a_class_is_normal_only_if_the_others_differ_from_it_locally(shift):
    photos = torch.randn(24, 1, 50, 8)
    patches = slice(7, 8) if shift == "in one patch" else slice(None)
    photos[:8, :, patches, 0] += 12
    photos[16:, :, patches, 1] += 12
    novelty = Novelty({label: range(8 * label, 8 * label + 8) for label in range(3)}, photos.__getitem__)
    assert novelty.find_normal_class() == (1 if shift == "in one patch" else None)
    if shift == "in one patch":
        for normal_class in (1, None):
            assert (novelty.of(0, 0, normal_class) > 0.7).nonzero().tolist() == [[7]]
        assert not novelty.of(8, 1, 1).any()


@pytest.mark.parametrize("classes", [(1, 3), (0, 1, 3)])
def test_the_linear_probe_is_scikit_learns(classes):
    vectors = 5 * torch.randn(30, 4) + 2
    labels = torch.tensor(classes).repeat(15)[:30]
    expected = make_pipeline(StandardScaler(), LogisticRegression(C=0.1)).fit(vectors.numpy(), labels.numpy())
    actual = F.linear(vectors, *fit_linear((vectors, labels), 4)).softmax(1)
    np.testing.assert_allclose(actual[:, classes], expected.predict_proba(vectors.numpy()), atol=1e-5)


def test_sharpening_moves_a_map_onto_a_thin_line_and_keeps_a_flat_one():
    photo = torch.zeros(3, 56, 56)
    photo[:, :, 30:32] = -2
    coarse = torch.zeros(4, 4)
    coarse[:, 2] = 1  # the columns 28 to 41
    sharp = sharpen(coarse, photo)
    assert sharp[:, 30:32].min() > 1.4 * sharp[:, 33:].max()
    torch.testing.assert_close(sharpen(torch.full((4, 4), 0.3), photo), torch.full((56, 56), 0.3), atol=1e-3, rtol=0)


def test_a_fine_tuned_model_sees_whole_photos_for_enough_steps_and_shows_the_spot(keys, tmp_path):
    keys = keys | {"locality_images": 0, "learning_rate": 3e-3, "head_learning_rate": 1e-2, "layer_decay": 1}
    keys |= {"model": save(tiny(ml.LocalityViTModel), tmp_path / "source"), "pooling": "mean"}
    run = ml.train("classification/finetune", **keys, output_dir=tmp_path / "run")
    history = read_json(run.folder / "trainer_state.json")["log_history"]
    assert [entry["step"] for entry in history if "eval_accuracy" in entry] == list(range(10, 101, 10))
    assert run.results["eval_accuracy"] > 0.9
    photo, mask = part(101, "rust")
    [prediction] = ml.predict(run.folder, [photo])
    assert mask.flat[prediction.heatmap().argmax()]
    assert prediction.heatmap("mould").max() < 0.2

    del keys["crop_size"]
    run = ml.train("classification/finetune", **keys, num_train_epochs=2, output_dir=tmp_path / "short")
    assert read_json(run.folder / "trainer_state.json")["global_step"] == 2
    processor = read_json(run.folder / "preprocessor_config.json")
    assert (processor["size"], processor["do_center_crop"]) == ({"height": 12, "width": 20}, False)


def test_a_run_of_the_earlier_finetune_recipe_is_still_the_same_run(cli, keys, tmp_path):
    earlier = ("--whole_photo", "no", "--crop_scale", "0.35,1.0", "--auto_augment", "rand", "--mix_prob", 0.5)
    command = ("train", "classification/finetune", *flags(keys), "--max_steps", 1, "--output_dir", tmp_path)
    cli(*command, *earlier)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("whole_photo: false\n", ""))
    write_record(tmp_path / "run.json", read_json(tmp_path / "run.json") | {"data_version": 3})
    assert "holds this run, finished" in cli(*command)


def test_training_on_whole_photos_keeps_their_corners():
    photo = np.zeros((20, 90, 3), np.uint8)
    photo[:5, :10] = 255
    batch = ml.CutMixCollator(2, crop_size=16, whole_photo=True, mix_prob=0)([{"image": photo, "label": 0}] * 20)
    assert (batch["pixel_values"][:, 0, 0, [0, -1]].amax(1) > 1.5).all()


def test_fine_tuning_a_fast_model_drops_its_patch_head(run, keys, tmp_path):
    keys = keys | {"model": run.folder, "locality_images": 0}
    tuned = ml.train("classification/finetune", **keys, max_steps=1, output_dir=tmp_path)
    assert read_json(tuned.folder / "config.json")["classification_head"] == "linear"


@pytest.mark.parametrize("variant", ["plain", "registers", "converted", "jumbo", "swin"])
def test_every_classifier_has_maps_that_are_0_outside_its_crop(tmp_path, variant):
    model = build(variant).requires_grad_(False)
    processor = ml.LocalityImageProcessor(size={"shortest_edge": 18}, do_center_crop=True, crop_size=18)
    with torch.no_grad():
        [prediction] = ml.predict(save(model, tmp_path, processor), [noise(size=(40, 80))])
        heatmap = prediction.heatmap()
    assert heatmap.shape == (40, 80)
    assert not heatmap[:, :20].any()
    assert not heatmap[:, 60:].any()
    assert 0 < heatmap.max() <= 1
    assert not np.allclose(*(prediction.heatmap(index) for index in (0, 1)))


def test_a_prediction_is_still_a_plain_record(cli, tmp_path):
    folder = save(tiny(), tmp_path / "model")
    photo = write_image(tmp_path / "a.png")
    [prediction] = ml.predict(folder, photo)
    assert dataclasses.asdict(prediction).keys() == {"name", "labels", "scores"}
    assert pickle.loads(pickle.dumps(prediction)) == prediction
    with pytest.raises(ml.UserError, match="not one of this model's 3 classes"):
        prediction.heatmap("cat")
    printed = cli("predict", folder, photo, "--output_dir", tmp_path / "out", "--format", "coco", status=2)
    assert "classification/fast" in printed
