"""A person's labels beat the guesses of `predict`, and labels of several formats train together."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import modeling_locality as ml
from modeling_locality.core.errors import UserError
from modeling_locality.data.loading import load_labelled, load_photos
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.data.unlabeled import labelled_records
from tests.data.test_descriptions import bands, coco, write
from tests.support.files import load_masks, noise, write_image
from tests.support.models import SEGMENTER, save, tiny
from tests.tasks.segmentation.test_predictions import write_masks

IGNORE = -100
ALL = {"holdout_fraction": 0}
GUESS = [1, 1, 0, 0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tiny(SEGMENTER, num_labels=2, id2label={0: "background", 1: "crack"}), tmp_path_factory.mktemp("model"))


@pytest.fixture
def predict(model):
    """Write predictions whose masks are all `GUESS`, from the top down."""

    def run(photos, output, **options):
        predictions = [replace(each, mask=bands(*GUESS)) for each in ml.predict(model, photos)]
        write_masks(predictions, ["background", "crack"], output, **options)
        return output

    return run


def photos(root, names, suffix=".jpg"):
    for name in names:
        write_image(root / f"{name}{suffix}", noise(ord(name)))
    return root


def outline(path, label="crack", band=3):
    """Label one of the four bands in LabelMe, which keeps the other keys of a file that it edits."""
    shape = {"label": label, "shape_type": "rectangle", "points": [[0, 4 * band], [15, 4 * band + 3]]}
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | {"shapes": [shape]}))


def read(data, key="train"):
    return {row["name"].rpartition("/")[2][0]: row["mask"][1::4, 8].tolist() for row in data.rows[key]}


def with_masks(root, names, values=(0, 1, 0, 0)):
    photos(root / "images", names)
    return write(root, {f"masks/{name}.png": bands(*values) for name in names})


@pytest.mark.parametrize("format", [None, "labelme", "coco"])
def test_labelme_files_beat_the_predictions_beside_them(tmp_path, predict, format):
    predict(photos(tmp_path, "abcde", ".png"), tmp_path, format=format)
    for name in "ab":
        outline(tmp_path / f"{name}.json")
    by_hand = [0, 0, 0, 1]
    assert read(load_masks(tmp_path, ALL)) == {"a": by_hand, "b": by_hand, "c": GUESS, "d": GUESS, "e": GUESS}
    data = load_masks(tmp_path, {"holdout_fraction": 0.5})
    assert (list(read(data, "eval").values()), len(data.rows["train"])) == ([by_hand], 4)
    found = ml.check(tmp_path)
    assert (found["guesses"], found["problems"], list(found["classes"])) == (3, [], ["background", "crack"])
    assert [record.name for record in labelled_records(DataOptions(data=str(tmp_path)))] == ["a.png", "b.png"]


def test_guesses_alone_are_trained_on_without_a_score(tmp_path, predict, model, blank_plots):
    guessed = predict(photos(tmp_path / "photos", "abc"), tmp_path / "guessed", format="labelme")
    for data in (guessed, guessed / "labelme", shutil.make_archive(guessed, "zip", guessed)):
        assert ml.check(data)["guesses"] == 3
        with pytest.raises(UserError, match="all guesses"):
            ml.evaluate(model, data)
    run = ml.train("segmentation/probe", model=model, data=guessed, max_steps=1, output_dir=tmp_path / "run")
    assert "There is no score" in run.headline["score"]
    outline(guessed / "labelme/b.json")
    assert ml.evaluate(model, guessed)["samples"] == 1


def test_the_same_command_goes_on_once_every_unlabelled_photo_has_a_guess(tmp_path, predict):
    folder = photos(tmp_path / "photos", "abcd")
    data = predict(folder, with_masks(tmp_path / "data", "ab") / "guessed", format="labelme").parent
    loaded = load_labelled(DataOptions(data=str(data), **ALL), MaskOptions(), unlabeled_data=str(folder))
    assert (len(loaded.rows["train"]), loaded.unlabeled) == (4, None)


def test_guesses_in_a_validation_folder_are_neither_scored_nor_trained_on(tmp_path, predict):
    photos(tmp_path / "train", "ab")
    predict(photos(tmp_path / "val", "cd").parent, tmp_path)
    outline(tmp_path / "val/c.json")
    data = load_masks(tmp_path)
    assert (list(read(data)), list(read(data, "eval"))) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    ("values", "options", "names"),
    [((0, 1, 0, 0), {}, None), ((0, 255, 0, 0), {}, None), ((0, 1, 0, 7), {"ignore_index": 7}, ["wall", "crack"])],
)
def test_mask_images_and_corrected_polygons_train_together(tmp_path, predict, values, options, names):
    data = with_masks(tmp_path / "data", "ab", values)
    guessed = predict(photos(tmp_path / "photos", "abcd"), data / "guessed", format="labelme")
    outline(guessed / "labelme/c.json")
    loaded = load_masks(data, ALL | {"class_names": names}, **options)
    mask = [0, 1, 0, IGNORE if options else 0]
    assert loaded.class_names == (names or ["background", "crack"])
    assert read(loaded) == {"a": mask, "b": mask, "c": [0, 0, 0, 1], "d": GUESS}
    assert read(load_masks(data, trained=loaded), "eval") == {"a": mask, "b": mask, "c": [0, 0, 0, 1]}


@pytest.mark.parametrize("value", [1, 255])
def test_polygons_add_a_class_and_the_model_still_reads_the_mask_images(tmp_path, value):
    data = write(with_masks(tmp_path / "data", "ab", (0, value, 0, 0)), {"classes.txt": "background\ncrack"})
    only_masks = shutil.copytree(data, tmp_path / "only-masks")
    outline(photos(data / "images", "c") / "c.json", "moss", band=0)
    loaded = load_masks(data, ALL)
    assert loaded.class_names == ["background", "crack", "moss"]
    assert read(loaded) == {"a": [0, 1, 0, 0], "b": [0, 1, 0, 0], "c": [2, 0, 0, 0]}
    assert read(load_masks(data, trained=loaded), "eval") == read(loaded)
    assert read(load_masks(only_masks, trained=loaded), "eval") == {"a": [0, 1, 0, 0], "b": [0, 1, 0, 0]}


def test_masks_without_names_are_not_matched_to_polygons_by_guessing(tmp_path):
    outline(photos(with_masks(tmp_path, "ab", (0, 1, 2, 0)) / "images", "c") / "c.json")
    with pytest.raises(UserError, match="--class_names"):
        load_masks(tmp_path)
    assert read(load_masks(tmp_path, ALL | {"class_names": ["background", "moss", "crack"]}))["c"] == [0, 0, 0, 2]


def test_a_coco_export_joins_mask_images(tmp_path):
    write(with_masks(tmp_path, "xy"), {"classes.txt": "background\ncrack"})
    coco(tmp_path / "cvat", [[0, 0, 16, 0, 16, 4, 0, 4]])
    loaded = load_masks(tmp_path, ALL)
    assert loaded.class_names == ["background", "crack", "moss"]
    assert (read(loaded)["x"], read(loaded)["0"]) == ([0, 1, 0, 0], [2, 0, 0, 0])


def test_guesses_beside_a_yolo_export_lose_to_its_labels(tmp_path, predict):
    photos(tmp_path / "images/train", "ab")
    labels = {f"labels/train/{name}.txt": "0 0 0.75 1 0.75 1 1 0 1" for name in "ab"}
    write(tmp_path, {"data.yaml": "train: images/train\nnames: [crack]", **labels})
    predict(tmp_path / "images", tmp_path / "guessed", format="labelme")
    assert read(load_masks(tmp_path, ALL)) == {"a": [0, 0, 0, 1], "b": [0, 0, 0, 1]}


def test_a_classifiers_untouched_table_is_never_scored(tmp_path):
    classifier = save(tiny(), tmp_path / "model")
    table = ml.predict(classifier, photos(tmp_path / "photos", "abc")).save(tmp_path / "photos")
    with pytest.raises(UserError, match="all guesses"):
        ml.evaluate(classifier, table)
    table.write_text(table.read_text() + "\n")
    assert ml.evaluate(classifier, table)["accuracy"] == 1


def test_a_corrected_mask_beats_its_untouched_polygons(tmp_path, predict):
    guessed = predict(photos(tmp_path / "photos", "ab"), tmp_path / "guessed", format="labelme")
    painted = Image.open(guessed / "masks/a.png").transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    painted.convert("RGB").save(guessed / "masks/a.png")
    assert read(load_masks(guessed, ALL)) == {"a": [0, 0, 1, 1], "b": GUESS}
    outline(guessed / "labelme/a.json")
    with pytest.raises(UserError, match=r"two labels that people made: labelme/a\.json and .*masks/a\.png"):
        load_masks(guessed, ALL)


def test_two_peoples_labels_for_one_photo_are_refused(tmp_path, predict):
    data = with_masks(tmp_path, "ab")
    outline(data / "images/a.json")
    with pytest.raises(UserError, match=r"images/a\.jpg has two labels.*masks/a\.png and images/a\.json"):
        load_masks(data)
    (data / "images/a.json").unlink()
    outline(predict(data / "images", data / "guessed", format="labelme") / "labelme/b.json")
    with pytest.raises(UserError, match=r"images/b\.jpg has two labels.*guessed/labelme/b\.json"):
        load_masks(data)


def test_our_own_pictures_are_never_photos(tmp_path, predict, model):
    folder = photos(tmp_path, "ab")
    ml.suggest(model, folder, count=1, input_size=16, output_dir=folder / "suggested")
    predict(folder, folder, format="labelme", save_confidence=True)
    write_image(folder / "album/samples.jpg")
    rows = load_photos(DataOptions(data=str(folder)), "all").rows["all"]
    assert [row["name"] for row in rows] == ["a.jpg", "album/samples.jpg", "b.jpg"]


def test_a_photo_that_is_named_like_a_mask_is_a_photo_and_a_mask_is_named(tmp_path, model, caplog):
    photos(tmp_path, "ab", ".png")
    photos(tmp_path, "ab", "_L.png")
    assert [each.name for each in ml.predict(model, tmp_path)] == ["a.png", "a_L.png", "b.png", "b_L.png"]
    write(photos(tmp_path, "c", "_L.png"), {"a_L.png": bands(0, 1, 0, 0), "b_L.png": np.eye(16, dtype=np.uint8)})
    assert [each.name for each in ml.predict(model, tmp_path)] == ["a.png", "b.png", "c_L.png"]
    assert "2 images are taken for masks, and left out: a_L.png, b_L.png" in caplog.text


def test_a_copied_labelme_file_stays_a_guess_until_it_is_corrected(tmp_path, predict):
    predict(photos(tmp_path / "photos", "abc"), tmp_path / "guessed", format="labelme")
    labelled = shutil.copytree(tmp_path / "guessed/labelme", tmp_path / "labelled")
    outline(labelled / "a.json")
    assert ml.check(labelled, **ALL)["guesses"] == 2
    accepted = labelled / "b.json"
    accepted.write_text(accepted.read_text().replace('"checked": false', '"checked": true'))
    assert ml.check(labelled, **ALL)["guesses"] == 1
