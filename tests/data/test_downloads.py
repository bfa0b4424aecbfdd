"""Mask folders, label files and splits as people download them."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

import modeling_locality as ml
from modeling_locality.core.errors import UserError
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions
from tests.support.files import (
    class_folders,
    load_masks,
    mask_folders,
    masks_of,
    noise,
    read_json,
    write_image,
    write_images,
    write_recipe,
)
from tests.support.models import save, tiny


def pair(root, photo, masks):
    """One photo, and one-row masks of these values by their names."""
    for name, values in masks.items():
        write_image(root / name, values if isinstance(values, Image.Image) else np.array([values], np.uint8))
    write_image(root / photo, noise(len(list(root.rglob("*"))), (1, 3)))


def load(path, **options):
    return load_labelled(DataOptions(data=str(path), **options))


def names(data, key="eval"):
    return {row["name"]: data.class_names[row["label"]] for row in data.rows[key]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train/_classes.csv", "Pixel Value, Class\n0, background\n1, road\n2, car"),
        ("classes.txt", "name,id\ncar,2\nroad,1\nbackground,0"),
        ("classes.txt", "id name\n0 background\n1 road\n2 car"),
        ("classes.txt", "Class Names\nbackground\nroad\ncar"),
    ],
)
def test_a_header_is_no_class(tmp_path, name, text):
    for split in ("train", "valid"):
        pair(tmp_path, f"{split}/a.jpg", {f"{split}/a_mask.png": [0, 1, 2]})
    (tmp_path / name).write_text(text)
    assert load_masks(tmp_path).class_names == ["background", "road", "car"]


def test_cityscapes(tmp_path):
    for split in ("train", "val", "test"):
        kinds = {"labelIds": [7, 33, 4], "color": [1, 2, 3], "instanceIds": [9, 9, 9]}
        masks = {f"gtFine/{split}/ulm/ulm_{split}_gtFine_{kind}.png": values for kind, values in kinds.items()}
        pair(tmp_path, f"leftImg8bit/{split}/ulm/ulm_{split}_leftImg8bit.png", masks)
    data = load_masks(tmp_path)
    assert masks_of(data) == [[[0, 18, -100]]]
    assert (len(data.class_names), data.eval_name) == (19, "val")


def test_oxford_pets(tmp_path, caplog):
    for stem in ("Bengal_1", "pug_2", "unlisted"):
        pair(tmp_path, f"images/{stem}.jpg", {f"annotations/trimaps/{stem}.png": [1, 2, 3]})
    (tmp_path / "annotations/trainval.txt").write_text("Bengal_1 6 1 2\n")
    (tmp_path / "annotations/test.txt").write_text("pug_2 26 2 16\n")
    data = load_masks(tmp_path)
    assert masks_of(data, "eval") == [[[0, 1, 2]]]
    assert data.class_names == ["pet", "background", "border"]
    assert "unlisted.jpg" in caplog.text
    assert masks_of(load_masks(tmp_path, ignore_index=3)) == [[[0, 1, -100]]]


def test_several_masks_of_one_photo_are_joined(tmp_path):
    for name in ("benign/a (1)", "malignant/b"):
        pair(tmp_path, f"{name}.png", {f"{name}_mask.png": [255, 0, 0], f"{name}_mask_1.png": [0, 0, 255]})
    assert masks_of(load_masks(tmp_path)) == [[[1, 0, 1]]]


def test_a_png_beside_its_photo_is_a_mask_unless_it_is_a_copy(tmp_path):
    for stem in ("001", "002"):
        pair(tmp_path / "cells", f"{stem}.bmp", {f"{stem}.png": [0, 1, 1]})
        for suffix in ("bmp", "png"):
            write_image(tmp_path / f"copies/{stem}/a.{suffix}")
    assert masks_of(load_masks(tmp_path / "cells")) == [[[0, 1, 1]]]
    assert load(tmp_path / "copies").class_names == ["001", "002"]


@pytest.mark.parametrize("label_map", [None, "coco_stuff"])
def test_coco_stuffs_train_ids(tmp_path, label_map):
    for split in ("train2017", "val2017"):
        masks = {
            f"annotations/{split}/1.png": [12, 181, 255],
            f"annotations/{split}/1_labelTrainIds.png": [11, 170, 255],
        }
        pair(tmp_path, f"images/{split}/1.jpg", masks)
    data = load_masks(tmp_path, label_map=label_map)
    assert masks_of(data) == [[[11, 170, -100]]]
    assert len(data.class_names) == 171


def paletted(root, indices):
    for split, color in (("train", (255, 0, 0)), ("val", (0, 255, 0))):
        mask = Image.fromarray(np.array([indices], np.uint8))
        mask.putpalette([0, 0, 0, *color, *color])
        pair(root, f"images/{split}/a.jpg", {f"masks/{split}/a.png": mask})
    return root


def test_palettes_that_differ_are_read_by_colour_or_asked_about(tmp_path):
    data = load_masks(paletted(tmp_path / "own", [0, 1, 1]))
    assert data.class_names == ["0", "#00ff00", "#ff0000"]
    assert masks_of(data) + masks_of(data, "eval") == [[[0, 2, 2]], [[0, 1, 1]]]
    assert masks_of(load_masks(tmp_path / "own", trained=data), "eval") == [[[0, 1, 1]]]
    with pytest.raises(UserError, match="label_map indices"):
        load_masks(paletted(tmp_path / "gaps", [0, 2, 2]))
    assert masks_of(load_masks(tmp_path / "gaps", label_map="indices"), "eval") == [[[0, 2, 2]]]


def test_a_segmenter_is_scored_by_class_names(tmp_path):
    def named(folder, text, values):
        for split in ("train", "val"):
            pair(tmp_path / folder, f"images/{split}/a.jpg", {f"masks/{split}/a.png": values})
        (tmp_path / folder / "classes.txt").write_text(text)
        return tmp_path / folder

    trained = load_masks(named("first", "sky\nroad\ncar", [0, 1, 2]))
    assert masks_of(load_masks(named("other", "Car\nsky", [0, 1, 255]), trained=trained), "eval") == [[[2, 0, -100]]]
    unrelated = named("unrelated", "cat\ndog\neel", [0, 1, 2])
    with pytest.raises(UserError, match="cat, dog, eel are not among the model's"):
        load_masks(unrelated, trained=trained)
    assert masks_of(load_masks(unrelated, {"class_names": ["car", "sky", "road"]}, trained), "eval") == [[[2, 0, 1]]]


def test_a_classifier_is_scored_by_class_names(tmp_path):
    model = tiny(id2label={0: "a", 1: "b", 2: "c"})
    model.classifier.bias.data[2] = 100
    data = write_images(tmp_path / "data", "val/0/1.png", "val/0/2.png", "val/1/3.png", "val/2/4.png")
    assert ml.evaluate(save(model, tmp_path / "model"), data, class_names=["c", "a", "b"])["accuracy"] == 0.5


@pytest.mark.parametrize("protocol", ["knn", "linear", "lost"])
def test_mask_flags_are_refused_where_no_mask_is_read(protocol):
    with pytest.raises(UserError, match="Leave out `ignore_index`"):
        ml.evaluate(tiny(), "demo:digits", protocol=protocol, ignore_index=3)


def test_our_own_outputs_do_not_become_classes(cli, tmp_path, blank_plots):
    data = class_folders(tmp_path / "data", 6, 3) / "train"
    cli("train", write_recipe(tmp_path), "--data", data, "--locality_images", 2, "--output_dir", data / "runs/first")
    cli("analyze", data / "runs/first", "--output_dir", data / "report")
    cli("check", data, "--output_dir", data / "checked")
    ml.predict(tiny(ml.LocalityViTForSemanticSegmentation), noise()).save(data / "predicted")
    assert load(data).class_names == ["blue", "green", "red"]


def test_spellings_numbers_gaps_and_paths_in_a_label_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = write_images(tmp_path / "set", *(f"{name}.png" for name in "abcde"), "../away/f.png")
    rows = [f"{root}/a.png,1,train", "~/set/b.png,2.0,Training", "D:\\old\\c.png,1.0,val", "d.png,2,Validation"]
    (root / "metadata.csv").write_text(
        "\n".join(["file,label,split", *rows, "e.png,NaN,train", "~/away/f.png,1,valid"])
    )
    with pytest.raises(UserError, match=r"e.png has no label"):
        load(root)
    data = load(root, skip_bad_files=True)
    assert names(data, "train") == {"a.png": "1", "b.png": "2"}
    assert names(data) == {"c.png": "1", "d.png": "2", "away/f.png": "1"}
    (root / "metadata.csv").write_text("file,label,split\na.png,1,trian")
    with pytest.raises(UserError, match=r"line 2.*Did you mean 'train'"):
        load(root)


def test_the_holdout_has_every_class_and_is_the_same_in_a_zip(tmp_path, caplog):
    counts = {"a": 30, "b": 4, "c": 3}
    root = write_images(tmp_path / "set", *(f"{name}/{i}.png" for name, count in counts.items() for i in range(count)))
    held = names(load(root))
    assert sorted(held.values()) == ["a", "a", "a", "b", "c"]
    assert "rests on only 5 images" in caplog.text
    assert names(load(shutil.make_archive(root, "zip", tmp_path, "set"))) == {f"set/{k}": v for k, v in held.items()}


def test_a_rare_mask_class_is_on_both_sides_of_the_holdout(tmp_path):
    for index in range(20):
        pair(tmp_path, f"images/{index}.jpg", {f"masks/{index}.png": [0, 1, 2 * (index < 3)]})
    assert [mask[0][2] for mask in masks_of(load_masks(tmp_path), "eval")].count(2) == 1


def test_a_photo_in_two_splits_is_left_out_of_the_score(tmp_path, caplog):
    write_images(tmp_path, "train/a/1.png", "train/b/2.png", "val/a/3.png")
    write_images(tmp_path, "val/a/copy.bmp")
    assert list(names(load(tmp_path))) == ["val/a/3.png"]
    assert "since they are trained on: val/a/copy.bmp" in caplog.text
    assert "train/a/1.png and val/a/copy.bmp" in " ".join(ml.check(tmp_path)["notices"])


def test_file_names_that_are_not_utf8(cli, tmp_path, blank_plots):
    data = write_images(
        tmp_path / "data", *(os.fsdecode(name) for name in (b"caf\xe9/\xff.png", b"b/1.png", b"b/2.png"))
    )
    assert "caf%E9" in cli("check", data, "--output_dir", tmp_path / "check")
    cli("train", write_recipe(tmp_path), "--data", data, "--locality_images", 1, "--output_dir", tmp_path / "run")
    assert "caf%E9/%FF.png" in ml.predict(tmp_path / "run", data).save(tmp_path / "out").read_text()


def test_check_writes_its_findings_and_a_legend(cli, tmp_path):
    data = mask_folders(tmp_path / "data", 2, 1)
    cli("check", data, "--class_names", "dark,bright,red", "--output_dir", tmp_path / "out")
    found = read_json(tmp_path / "out/check.json")
    values = np.concatenate([np.ravel(Image.open(path)) for path in data.glob("masks/*/*")])
    shares = np.bincount(values)[:3] / (values != 255).sum()
    assert (found["layout"], found["splits"], found["problems"]) == ("photos and masks", {"train": 2, "val": 1}, [])
    assert found["classes"] == pytest.approx(dict(zip(["dark", "bright", "red"], shares, strict=True)))
    legend = np.array(Image.open(tmp_path / "out/samples.jpg"))[256:].astype(int)
    assert (np.abs(legend - (0xFF, 0x7F, 0x0E)).max(2) < 20).sum() > 50
