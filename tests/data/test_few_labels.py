"""Clicks, scribbles, and photos without masks."""

import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

import modeling_locality as ml
from modeling_locality.core.errors import UserError
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.data.unlabeled import labelled_records
from tests.data.test_descriptions import SQUARE, bands, check, coco, notices, pairs, shares, write
from tests.support.files import load_masks, masks_of, noise, read_json, write_image, write_images, write_recipe

IGNORE = -100
ALL = {"eval_split": "train"}
SPARSE = {"sparse_labels": True}


def clicks(root, *labels, size=(32, 32), count=2):
    """Photos with a click for each label, 10 px apart along the row 8."""
    shapes = [{"label": name, "shape_type": "point", "points": [[5 + 10 * i, 8]]} for i, name in enumerate(labels)]
    for index in range(count):
        write(root, {f"{index}.png": noise(index, size), f"{index}.json": {"shapes": shapes}})
    return root


def band_ids(data, key="train"):
    return np.array(masks_of(data, key)[0])[::4, 0].tolist()


@pytest.mark.parametrize(
    ("labels", "names", "ids"),
    [(("sky", "road"), ["road", "sky"], [1, 0]), (("sky", "_background_"), ["background", "sky"], [1, 0])],
)
@pytest.mark.parametrize("flags", [SPARSE, {}])
def test_only_clicked_pixels_and_classes_count(tmp_path, labels, names, ids, flags):
    write(clicks(tmp_path, *labels), {"labels.txt": "__ignore__\n_background_"})
    data = load_masks(tmp_path, **flags)
    assert data.mask_format.sparse
    mask = np.array(masks_of(data)[0])
    assert (data.class_names, mask[8, [5, 15]].tolist()) == (names, ids)
    assert (mask[12:] == IGNORE).all()
    assert "--sparse_labels" not in str(check(tmp_path, flags))


def test_a_file_of_points_is_sparse_beside_a_file_of_outlines(tmp_path):
    outline = {"label": "sky", "shape_type": "rectangle", "points": [[0, 0], [31, 7]]}
    write(clicks(tmp_path, "sky"), {"1.json": {"shapes": [outline]}})
    clicked, outlined = np.array(masks_of(load_masks(tmp_path, ALL)))
    assert (clicked[8, 5], clicked[20, 5], outlined[5, 5], outlined[20, 5]) == (1, IGNORE, 1, 0)


def test_points_and_lines_grow_with_the_photo(tmp_path):
    shapes = [
        {"label": "a", "shape_type": "point", "points": [[100, 100]]},
        {"label": "b", "shape_type": "line", "points": [[0, 500], [900, 500]]},
    ]
    write(tmp_path, {"x.png": Image.new("RGB", (1200, 1000)), "x.json": {"shapes": shapes}})
    column = load_masks(tmp_path, ALL, **SPARSE).rows["train"][0]["mask"][:, 100]
    assert ((column == 0).sum(), (column == 1).sum()) == (25, 24)


def test_sparse_outlines_need_two_classes(tmp_path):
    write(write_images(tmp_path, "a.jpg"), {"a.txt": SQUARE, "data.yaml": "names: [moss, wall]"})
    with pytest.raises(UserError, match=r"two classes must be marked; found moss\."):
        load_masks(tmp_path, ALL, **SPARSE)
    write(tmp_path, {"a.txt": f"{SQUARE}\n1 0 0.75 1 0.75 1 1 0 1"})
    assert band_ids(load_masks(tmp_path, ALL, **SPARSE)) == [0, 0, IGNORE, 1]


@pytest.mark.parametrize("mask", [bands(0, 0, 0, 255), bands(0, 0, 0, 1)])
def test_scribbles_need_two_classes(tmp_path, mask):
    with pytest.raises(UserError, match="two classes must be marked"):
        load_masks(pairs(tmp_path, mask, mask), **SPARSE)


@pytest.mark.parametrize(
    ("text", "names"),
    [(None, ["1", "2"]), ("a\nb", ["a", "b"]), ("unlabeled\na\nb", ["a", "b"]), ("background\nb", ["background", "b"])],
)
def test_scribbles_count_from_1(tmp_path, text, names):
    write(pairs(tmp_path, *[bands(0, 1, 2, 0)] * 2), {"classes.txt": text} if text else {})
    data = load_masks(tmp_path, **SPARSE)
    assert (data.class_names, band_ids(data)) == (names, [IGNORE, 0, 1, IGNORE])
    assert band_ids(load_masks(tmp_path, trained=data, **SPARSE), "eval") == [IGNORE, 0, 1, IGNORE]


def test_black_and_transparent_are_unmarked(tmp_path):
    colors = np.array([[255, 255, 255, 0], [255, 0, 0, 255], [0, 0, 255, 255], [0, 0, 0, 255]], np.uint8)
    pairs(tmp_path, *[colors[bands(0, 1, 2, 3)]] * 2)
    assert shares(tmp_path, {**SPARSE, "label_map": "compact"}) == [("#0000ff", 0.5), ("#ff0000", 0.5)]
    data = load_masks(write(tmp_path, {"labelmap.txt": "roof 255 0 0\nsky 0 0 255"}), **SPARSE)
    assert (data.class_names, band_ids(data)) == (["roof", "sky"], [IGNORE, 0, 1, IGNORE])


def test_nearly_unmarked_masks_of_several_classes_are_pointed_out(tmp_path):
    mask = np.zeros((16, 16), np.uint8)
    mask[0, :4] = 1
    assert "--sparse_labels" not in notices(pairs(tmp_path, mask, mask))
    mask[9, :4] = 2
    assert "96.9% of the pixels are unmarked" in notices(pairs(tmp_path, mask, mask))


@pytest.mark.parametrize("kind", ["clicks", "scribbles"])
@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("road\nsky", (0, 1, 1, 255), [0, 1, 1, IGNORE]),
        (None, (0, 1, 1, 255), [0, 1, 1, IGNORE]),
        ("sky\nroad", (0, 1, 1, 0), [1, 0, 0, 1]),
        ("background\nroad\nsky", (0, 1, 2, 2), [IGNORE, 0, 1, 1]),
    ],
)
def test_a_sparse_model_is_scored_on_dense_masks(tmp_path, kind, text, values, expected):
    if kind == "clicks":
        clicks(tmp_path / "sparse", "road", "sky")
    else:
        write(pairs(tmp_path / "sparse", *[bands(0, 1, 2, 0)] * 2), {"classes.txt": "road\nsky"})
    trained = load_masks(tmp_path / "sparse", **SPARSE)
    write(pairs(tmp_path / "dense", bands(*values)), {"classes.txt": text} if text else {})
    assert band_ids(load_masks(tmp_path / "dense", trained=trained), "eval") == expected


@pytest.mark.parametrize(("other", "expected"), [("background", [1, 1, 0, 0]), ("wall", [0, 0, IGNORE, IGNORE])])
def test_a_sparse_model_is_scored_on_dense_outlines(tmp_path, other, expected):
    trained = load_masks(clicks(tmp_path / "sparse", "moss", other), **SPARSE)
    assert (
        band_ids(load_masks(coco(tmp_path / "dense", [[0, 0, 8, 0, 8, 8, 0, 8]]), trained=trained), "eval") == expected
    )


def test_a_dense_model_is_scored_on_scribbles(tmp_path):
    trained = load_masks(write(pairs(tmp_path / "dense", *[bands(0, 1, 1, 1)] * 2), {"classes.txt": "road\nsky"}))
    write(pairs(tmp_path / "sparse", bands(0, 1, 2, 0)), {"classes.txt": "road\nsky"})
    assert band_ids(load_masks(tmp_path / "sparse", trained=trained, **SPARSE), "eval") == [IGNORE, 0, 1, IGNORE]


def load(data, photos, **options):
    return load_labelled(DataOptions(data=str(data), **options), MaskOptions(), unlabeled_data=str(photos))


def names(rows):
    return sorted(row["name"] for row in rows)


LABELS = {
    "folders": {f"masks/{index}.png": bands(0, 0, 0, index) for index in range(2)},
    "suffixes": {f"images/{index}_mask.png": bands(0, 0, 0, index) for index in range(2)},
    "twins": {f"images/{index}.png": bands(0, 0, 0, index) for index in range(2)},
    "yolo": {"labels/0.txt": "", "labels/1.txt": SQUARE},
    "runs": {"train.csv": "ImageId,EncodedPixels\n0.jpg,\n1.jpg,1 5"},
    "labelme": {
        "images/0.json": {"shapes": []},
        "images/1.json": {"shapes": [{"label": "a", "points": [[0, 0], [9, 0], [9, 9]]}]},
    },
    "coco": {
        "instances.json": {
            "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(2)],
            "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]]}],
            "categories": [{"id": 1, "name": "a"}],
        }
    },
}


@pytest.mark.parametrize("layout", LABELS)
def test_photos_without_labels_are_the_unlabelled_ones_and_empty_labels_are_negatives(tmp_path, layout, caplog):
    root = write(write_images(tmp_path / "set", *(f"images/{index}.jpg" for index in range(9))), LABELS[layout])
    data = load(root, root)
    assert sorted(names(data.rows["train"]) + names(data.rows["eval"])) == ["images/0.jpg", "images/1.jpg"]
    assert names(data.unlabeled) == [f"images/{index}.jpg" for index in range(2, 9)]
    assert data.unlabeled[0]["image"].shape == (3, 16, 16)
    assert "are not in" not in caplog.text and "all background" not in caplog.text
    assert len(load(root, tmp_path).unlabeled) == 7
    labelled = labelled_records(DataOptions(data=str(root)))
    assert [record.image for record in labelled] == [str(root / f"images/{index}.jpg") for index in range(2)]


def test_a_photo_without_a_mask_is_an_error_unless_it_is_among_the_unlabelled(tmp_path):
    root = write(write_images(tmp_path / "set", *(f"images/{index}.jpg" for index in range(3))), LABELS["folders"])
    with pytest.raises(UserError, match=r"(?s)2.jpg has no mask.*--unlabeled_data"):
        load(root, write_image(tmp_path / "other/a.png", noise(9)).parent)
    assert "--unlabeled_data" in check(root)["problems"][0]
    assert "1 unlabelled photos would be trained on." in ml.check(root, unlabeled_data=root)["notices"]


def test_copies_of_training_photos_go_silently_and_of_scored_ones_with_a_warning(tmp_path, caplog):
    stems = ["train/a", "val/b", "val/c", "test/d"]
    write_images(tmp_path / "set", *(f"images/{stem}.png" for stem in stems))
    write(tmp_path / "set", {f"masks/{stem}.png": bands(0, 0, 1, 1) for stem in stems})
    write_images(tmp_path / "photos", "trained.bmp", "b.bmp", "c.bmp", "d.bmp", "new.png")
    assert names(load(tmp_path / "set", tmp_path / "photos", max_eval_samples=1).unlabeled) == ["new.png"]
    assert "3 photos of `unlabeled_data` are scored, and left out: b.bmp, c.bmp, d.bmp" in caplog.text
    assert "trained.bmp" not in caplog.text


def test_unlabelled_data_that_cannot_be_used(tmp_path):
    root = pairs(tmp_path / "set", *[bands(0, 0, 1, 1)] * 2)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=r"Found no images.*empty"):
        load(root, tmp_path / "empty")
    with pytest.raises(UserError, match="already trained on or scored"):
        load(root, shutil.make_archive(root, "zip", root))
    with pytest.raises(UserError, match="cannot be used with `streaming`"):
        load(root, root, streaming=True)
    write(tmp_path, {"photos/cut.jpg": "junk", "photos/new.png": noise(7)})
    with pytest.raises(UserError, match=r"(?s)unlabelled photos cannot be used.*cut.jpg"):
        load(root, tmp_path / "photos")
    assert names(load(root, tmp_path / "photos", skip_bad_files=True).unlabeled) == ["new.png"]


def test_a_dataset_in_which_only_some_rows_have_masks(tmp_path):
    masks = [Image.fromarray(bands(0, 0, 1, 1))] * 2 + [None]
    table = datasets.Dataset.from_dict({"image": [noise(seed) for seed in range(3)], "mask": masks})
    assert "1 unlabelled photos would be trained on." in ml.check(table, unlabeled_data=table)["notices"]


def test_a_run_on_a_folder_that_is_being_clicked_is_scored_on_its_own_holdout(tmp_path, blank_plots):
    root = clicks(tmp_path / "photos", "road", "sky", count=4)
    write(root, {f"later{index}.png": noise(9 + index, (32, 32)) for index in range(12)})
    keys = {"task": "segmentation", "data": root, "unlabeled_data": root, "max_steps": 2, **SPARSE}
    keys |= {"head_first_steps": 2, "cutmix_views": "auto"}
    run = ml.train(write_recipe(tmp_path), **keys, output_dir=tmp_path / "run")
    assert read_json(run.folder / "run.json")["conditions"]["unlabelled images"] == 12
    assert str(tmp_path) not in (run.folder / "README.md").read_text()
    scored = ml.evaluate(run.folder, root)
    assert (scored["samples"], scored["class_names"]) == (1, ["road", "sky"])
    assert scored["mean_iou"] == pytest.approx(run.results["eval_mean_iou"])
    with pytest.raises(UserError, match="unlabeled_data"):
        ml.evaluate(run.folder, root, unlabeled_data=root)


def test_class_names_may_list_classes_that_are_not_drawn_yet(tmp_path):
    data = load_masks(clicks(tmp_path, "moss", "rock"), ALL | {"class_names": ["rock", "sand", "moss"]}, **SPARSE)
    assert data.class_names == ["rock", "sand", "moss"]
    assert data.rows["train"][0]["mask"][8, [5, 15, 30]].tolist() == [2, 0, IGNORE]


def test_only_a_sample_of_very_many_unlabelled_photos_is_read(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("modeling_locality.data.unlabeled.MAX_UNLABELED", 3)
    photos = write_images(tmp_path / "photos", *(f"{index}.png" for index in range(20)))
    options = DataOptions(data=str(clicks(tmp_path / "set", "moss", "rock")), holdout_fraction=0)
    assert len(load_labelled(options, MaskOptions(), unlabeled_data=str(photos)).unlabeled) == 5
    assert "Of the 20 photos of `unlabeled_data`, a fixed sample of 5 is read" in caplog.text
