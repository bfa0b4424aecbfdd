"""COCO, YOLO and LabelMe, on files made here."""

import base64
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from modeling_locality.core.errors import UserError
from modeling_locality.data.decoding import shapes
from tests.support.files import encoded, load_masks, mask_folders, masks_of, noise, write_image, write_images

SQUARE, SMALL = [2, 2, 12, 2, 12, 12, 2, 12], [4, 4, 8, 4, 8, 8, 4, 8]


def boxes(*painted):
    """A 16x16 mask of (value, first, stop) squares, painted in order."""
    mask = np.zeros((16, 16), int)
    for value, first, stop in painted:
        mask[first:stop, first:stop] = value
    return mask.tolist()


def write_coco(path, by_photo, categories=((1, "cat"), (2, "dog"))):
    content = {"images": [], "annotations": []}
    content["categories"] = [dict(zip(("id", "name", "supercategory"), each, strict=False)) for each in categories]
    for index, (name, objects) in enumerate(by_photo.items()):
        content["images"].append({"id": index, "file_name": name, "width": 16, "height": 16})
        content["annotations"] += [
            {"image_id": index, "category_id": key, "segmentation": shape} for key, shape in objects
        ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def test_roboflows_coco_export(tmp_path):
    write_images(tmp_path, "train/a.jpg", "train/empty.jpg", "valid/a.jpg")
    first = ((0, "cat", "none"), (1, "cat", "cat"), (5, "dog", "cat"))
    write_coco(
        tmp_path / "train/_annotations.coco.json", {"a.jpg": [(5, [SMALL]), (1, [SQUARE])], "empty.jpg": []}, first
    )
    write_coco(tmp_path / "valid/_annotations.coco.json", {"a.jpg": [(1, [SMALL])]}, ((1, "dog"),))
    before, data = set(tmp_path.rglob("*")), load_masks(tmp_path)
    assert data.class_names == ["background", "cat", "dog"]
    assert masks_of(data) == [boxes((1, 2, 12), (2, 4, 8)), boxes()]
    assert masks_of(data, "eval") == [boxes((2, 4, 8))]
    assert set(tmp_path.rglob("*")) == before


def test_cocos_own_layout_with_both_kinds_of_run_lengths(tmp_path, caplog):
    write_images(tmp_path, "train2017/a.jpg", "val2017/b.jpg", "test2017/c.jpg")
    runs = coco_masks.encode(np.asfortranarray(boxes((1, 3, 14)), np.uint8))
    compressed = {"size": [16, 16], "counts": runs["counts"].decode()}
    write_coco(tmp_path / "annotations/instances_train2017.json", {"a.jpg": [(2, compressed)]})
    listed = {"size": [16, 16], "counts": [0, 2, 14, 2, 238]}
    write_coco(tmp_path / "annotations/instances_val2017.json", {"b.jpg": [(1, listed)]})
    (tmp_path / "annotations/captions_val2017.json").write_text("never read")
    data = load_masks(tmp_path)
    assert masks_of(data) + masks_of(data, "eval") == [boxes((2, 3, 14)), boxes((1, 0, 2))]
    assert "test2017/c.jpg" in caplog.text


@pytest.mark.parametrize("given", ["", "result.json"])
def test_one_coco_file_with_another_machines_paths(tmp_path, given):
    write_images(tmp_path, "images/train/a.jpg", "images/val/a.jpg")
    photos = {"C:\\set\\train\\A.JPG": [(1, SQUARE)], "/home/me/val/a.jpg": [(2, [SMALL])]}
    write_coco(tmp_path / "result.json", photos)
    data = load_masks(tmp_path / given)
    assert masks_of(data) + masks_of(data, "eval") == [boxes((1, 2, 12)), boxes((2, 4, 8))]


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ([(1, [])], "boxes but no outlines.*COCO Segmentation"),
        ([(1, [SQUARE]), (1, [])], "(?s)skip_bad_files.*a box but no outline"),
        ([(9, [SQUARE])], "category id 9"),
        ([(1, [[0, 0, 5, 5, 9]])], "not a list of x and y"),
        ([(1, [[0, 0, 5, 5, 1e12, 0]])], "longer than the limit"),
        ([(1, [[0, 0, 5, 5, float("nan"), 0]])], "not a number"),
        ([(1, {"size": [16, 16], "counts": [1, 9999]})], "does not add up"),
        ([(1, {"size": [16, 16], "counts": "11"})], "does not add up"),
        ([(1, {"size": [8, 8], "counts": [64]})], r"of size \[8, 8\]"),
        ([(1, [[0.1, 0.1, 0.3, 0.1, 0.3, 0.3]])], "must be pixels"),
        ([(1, [[20, 20, 30, 20, 30, 30]])], "single class"),
        ([(1, [list(range(22))])], "11 points, and the limit is 10"),
    ],
)
def test_faulty_coco_files_name_the_cause(tmp_path, monkeypatch, objects, message):
    monkeypatch.setattr(shapes, "MAX_POINTS", 10)
    write_coco(write_images(tmp_path, "a.jpg", "b.jpg") / "instances.json", {"a.jpg": objects, "b.jpg": []})
    with pytest.raises(UserError, match=message):
        load_masks(tmp_path)


def test_each_real_shape_is_pycocotools(shared):
    from pycocotools.coco import COCO

    from modeling_locality.data.sources.coco import _paint

    coco, overlaps = COCO(shared / "data/coco-sample/instances.json"), []
    for annotation in coco.anns.values():
        theirs = coco.annToMask(annotation) > 0
        canvas = shapes.Canvas(theirs.shape[::-1], {"object": 1})
        _paint([("object", annotation["segmentation"])], canvas)
        ours = canvas.mask > 0
        overlaps.append((ours & theirs).sum() / (ours | theirs).sum())
    print(len(overlaps), min(overlaps))
    assert min(overlaps) >= 0.98


def yolo_line(index, points):
    return " ".join(map(str, [index, *(number / 16 for number in points)])) + "\n"


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        ("{kind}/{split}", "path: /content/gone\ntrain: images/train \nval: images/valid\nnc: 2\nnames: ['no', 007]"),
        (
            "{split}/{kind}",
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames:\n  1: 007\n  0: no",
        ),
        ("{split}/{kind}", "train: C:\\set\\train\\images\nval: [/gone/valid/images]\nnames: [no, '007']"),
    ],
)
def test_yolo(tmp_path, place, settings):
    (tmp_path / "data.yaml").write_text(settings)
    labels = {"train/a": yolo_line(1, SMALL) + yolo_line(0, SQUARE), "train/b": "", "train/c": None}
    for seed, (name, text) in enumerate({**labels, "valid/a": yolo_line(1, SQUARE)}.items()):
        split, stem = name.split("/")
        write_image(tmp_path / place.format(kind="images", split=split) / f"{stem}.jpg", noise(seed))
        path = tmp_path / place.format(kind="labels", split=split) / f"{stem}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            path.write_text(text)
    data = load_masks(tmp_path)
    assert data.class_names == ["background", "no", "007"]
    assert masks_of(data, "eval") == [boxes((2, 2, 12))]
    assert masks_of(data) == [boxes((1, 2, 12), (2, 4, 8)), boxes(), boxes()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0.5 0.5 0.2 0.2", "boxes but no outlines"),
        (yolo_line(0, SQUARE) + "0 0.5 0.5 0.2 0.2", "line 2: an object has a box"),
        (yolo_line(3, SQUARE), "class id 3"),
        ("0 2 2 12 2 12 12", "shares of the photo's size"),
        ("0 0,1 0,1 0,5 0,1 0,5 0,5", "separated by spaces"),
    ],
)
def test_faulty_yolo_labels_name_the_cause(tmp_path, text, message):
    (write_images(tmp_path, "a.jpg", "b.jpg") / "a.txt").write_text(text)
    (tmp_path / "data.yaml").write_text("names: [cat]")
    with pytest.raises(UserError, match=message):
        load_masks(tmp_path)


def test_labelme_draws_in_file_order(tmp_path):
    patch = base64.b64encode(encoded(Image.new("L", (2, 2), 1))["bytes"]).decode()
    drawn = {
        "train/a": [
            ("dog", "polygon", [[4, 4], [7, 4], [7, 7], [4, 7]]),
            ("cat", "rectangle", [[11, 11], [2, 2]]),
            ("_background_", "rectangle", [[5, 5], [6, 6]]),
            ("__ignore__", "rectangle", [[14, 14], [15, 15]]),
            ("dog", "mask", [[0, 0], [1, 1]]),
        ],
        "val/b": [("dog", "circle", [[8, 8], [8, 12]])],
    }
    for name, objects in drawn.items():
        listed = [
            {"label": label, "shape_type": kind, "points": points, "mask": patch} for label, kind, points in objects
        ]
        content = {"shapes": listed, "imagePath": "..\\old\\renamed.png", "imageWidth": 16, "imageHeight": 16}
        content["imageData"] = base64.b64encode(encoded(noise())["bytes"]).decode()
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    write_image(tmp_path / "train/a.png")
    data = load_masks(tmp_path)
    assert data.class_names == ["background", "cat", "dog"]
    assert masks_of(data) == [boxes((1, 2, 12), (0, 5, 7), (-100, 14, 16), (2, 0, 2))]
    (disc,) = masks_of(data, "eval")
    assert disc[8] == [0] * 4 + [2] * 9 + [0] * 3
    assert disc[4][4] == 0


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("annotations.xml", "<annotations><image name='a.jpg'/></annotations>", "CVAT.*COCO 1.0"),
        ("a.xml", "<annotation><object><bndbox/></object></annotation>", "boxes but no outlines"),
        ("project.json", '[{"annotations": [{"result": [{"from_name": "x"}]}]}]', "Label Studio.*COCO"),
    ],
)
def test_other_exports_are_told_what_to_choose(tmp_path, name, text, message):
    (write_images(tmp_path, "a.jpg", "b.jpg") / name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_masks(tmp_path)


def test_names_are_read_from_a_yaml_with_old_mac_line_ends(tmp_path):
    write_images(tmp_path, "images/train/a.jpg", "images/val/b.jpg")
    (tmp_path / "data.yaml").write_bytes(b"train: images/train\rval: images/val\rnames: [cat]\r")
    for name in ("train/a", "val/b"):
        (tmp_path / f"labels/{name}.txt").parent.mkdir(parents=True)
        (tmp_path / f"labels/{name}.txt").write_text("0 0.1 0.1 0.6 0.1 0.6 0.6")
    assert load_masks(tmp_path).class_names == ["background", "cat"]


@pytest.mark.parametrize("name", [None, " "])
def test_a_class_without_a_name_is_refused(tmp_path, name):
    objects = {"a.jpg": [(1, [[1, 1, 9, 1, 9, 9]])], "b.jpg": []}
    write_coco(write_images(tmp_path, *objects) / "instances.json", objects, [(1, name)])
    with pytest.raises(UserError, match="without a name"):
        load_masks(tmp_path)


def test_a_class_file_of_ids_alone_is_refused(tmp_path):
    (mask_folders(tmp_path) / "classes.txt").write_text("Pixel Value\n0\n1\n2")
    with pytest.raises(UserError, match="none of names"):
        load_masks(tmp_path)
