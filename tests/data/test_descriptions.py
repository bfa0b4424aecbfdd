"""A download is read as it describes itself, or refused with a message that names the cause."""

import base64
import json
import shutil
import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

import modeling_locality as ml
from modeling_locality.core.errors import UserError
from modeling_locality.data.checking import check_data
from modeling_locality.data.loading import load_for_pretraining, load_labelled, load_photos
from modeling_locality.data.options import DataOptions, MaskOptions
from tests.support.files import encoded, load_masks, masks_of, noise, write_image, write_images, write_parquet
from tests.support.models import tiny

SQUARE = "0 0 0 0.5 0 0.5 0.5 0 0.5"  # a YOLO outline of a quarter of the photo
FOLDERS = [f"{folder}/{folder}{index}.jpg" for folder in ("cat", "dog") for index in range(3)]


def write(root, files):
    """Write text as it is, arrays and PIL images as images, and anything else as JSON."""
    for name, content in files.items():
        if isinstance(content, np.ndarray | Image.Image):
            write_image(root / name, content)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def bands(*values, dtype=np.uint8):
    """A 16x16 mask of four equal horizontal bands."""
    return np.repeat(np.array(values, dtype), 64).reshape(16, 16)


def paletted(mask, *colors):
    image = Image.fromarray(mask)
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def pairs(root, *masks):
    write_images(root, *(f"images/{index}.jpg" for index in range(len(masks))))
    return write(root, {f"masks/{index}.png": mask for index, mask in enumerate(masks)})


def check(path, masks=None, **options):
    return check_data(DataOptions(data=str(path), **options), MaskOptions(**masks or {})).to_dict()


def shares(path, masks=None, **options):
    found = check(path, masks, **options)
    assert found["problems"] == []
    return list(found["classes"].items())


def notices(path):
    return "\n".join(check(path)["notices"])


def yolo_set(root, *names):
    write_images(root, *(f"images/{name}.jpg" for name in names))
    return write(root, {f"labels/{name}.txt": SQUARE for name in names})


def coco(root, outlines, **image):
    names = [f"{index}.jpg" for index in range(len(outlines))]
    images = [{"id": name, "file_name": name, "width": 16, "height": 16, **image} for name in names]
    objects = [
        {"image_id": name, "category_id": 1, "segmentation": [outline]}
        for name, outline in zip(names, outlines, strict=True)
        if outline
    ]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "moss"}]}
    return write(write_images(root, *names), {"instances.json": content})


@pytest.mark.parametrize(
    "folders",
    [
        ("train_images", "test_images"),
        ("stage1_train", "stage1_test"),
        ("images", "export"),
        ("images_001", "images_002"),
    ],
)
def test_folders_named_like_splits_or_photos_are_not_classes(tmp_path, folders):
    write_images(tmp_path, *(f"{folder}/{folder}{index}.jpg" for folder in folders for index in range(3)))
    with pytest.raises(UserError, match=f"{folders[0]}.*not taken for classes.*--class_names"):
        check(tmp_path)
    assert shares(tmp_path, class_names=list(folders)) == [(folders[0], 0.5), (folders[1], 0.5)]
    assert load_photos(DataOptions(data=str(tmp_path))).class_names == []
    assert load_for_pretraining(DataOptions(data=str(tmp_path), holdout_fraction=0.5)).class_names == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("via.json", {"cat0.jpg1": {"filename": "cat0.jpg", "regions": [{"shape_attributes": {}}]}}, "VIA"),
        ("cat/ann/cat0.jpg.json", {"objects": [{"classTitle": "ear", "points": {}}]}, "Supervisely"),
        ("annotations.xml", '<annotations><image name="cat/cat0.jpg"/></annotations>', "CVAT"),
        ("cat/cat0.xml", "<annotation><folder>cat</folder><bndbox/><polygon/></annotation>", "outlines in a format"),
        ("via.csv", "filename,region_shape_attributes\ncat0.jpg,{}", "VIA"),
        ("project.json", [{"data": {"image": "0a1b2c3d-cat0.jpg"}, "result": [{"from_name": "x"}]}], "Label Studio"),
        ("export.ndjson", {"external_id": "cat0.jpg", "objects": [{"polygon": [{"x": 1}]}]}, "outlines in a format"),
        ("_classes.csv", "filename,sick,old\ncat0.jpg,0,1\ncat1.jpg,1,0\ndog0.jpg,0,1", "would go unused"),
        ("roofs.geojson", {"type": "FeatureCollection"}, "GeoJSON"),
        ("labels.json", {"cat0.jpg": "sick", "dog0.jpg": "well"}, "would go unused"),
        ("sheet.csv", "id;diagnosis\ncat0;sick\ncat1;well\ndog0;sick\n", "would go unused.*--label_column"),
    ],
)
def test_label_files_that_would_go_unused_are_named(tmp_path, name, content, message):
    write(write_images(tmp_path, *FOLDERS), {name: content})
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        check(tmp_path)
    with pytest.raises(UserError, match=message):
        load_labelled(DataOptions(data=str(tmp_path)))


@pytest.mark.parametrize("mask", ["shots/{}.npy", "masks/{}.npy", "shots/{}_seg.npy"])
def test_numpy_masks_are_named_but_features_are_not(tmp_path, mask):
    (write_images(tmp_path, *(f"shots/{index}.jpg" for index in range(4)), "more/x.jpg") / "masks").mkdir()
    for index in range(4):
        np.save(tmp_path / mask.format(index), np.random.default_rng(index).random((8, 8)))
    assert shares(tmp_path) == [("more", 0.2), ("shots", 0.8)]
    for index in range(4):
        np.save(tmp_path / mask.format(index), bands(0, 0, 1, 2))
    with pytest.raises(UserError, match=r"4 images such as .*\.npy look like masks.*PNG"):
        check(tmp_path)


def test_several_masks_of_each_photo_in_a_layout_like_cityscapes_are_not_a_class(tmp_path):
    write_images(tmp_path, *(f"rgb_anon/fog/{index}_rgb_anon.png" for index in range(4)))
    for kind in ("labelIds", "labelColor"):
        write(tmp_path, {f"gt/fog/{index}_gt_{kind}.png": bands(0, 0, 1, 2) for index in range(4)})
    with pytest.raises(UserError, match="look like masks"):
        check(tmp_path)


@pytest.mark.parametrize("mask", ["drawn/{}.png", "shots/{}_anno.png", "shots/truth_{}.png", "road_masks/other{}.png"])
def test_masks_in_an_unknown_layout_are_not_a_class(tmp_path, mask):
    write_images(tmp_path, *(f"shots/{index}.jpg" for index in range(4)), "more/x.jpg")
    write(tmp_path, {mask.format(index): bands(0, 0, 0, 255) for index in range(4)})
    with pytest.raises(UserError, match=r"4 images such as .* look like masks"):
        check(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.md", "# Cats and dogs"),
        ("dataset-metadata.json", {"title": "Pets", "regions": ["EU"], "labels": ["a"], "task": "segmentation"}),
        ("credits.csv", "file,author,license\ncat0.jpg,Al,CC0\ncat1.jpg,Bo,MIT\ndog0.jpg,Al,CC0"),
        ("train.csv", "path,label\ncat/cat0.jpg,0\ncat/cat1.jpg,0\ndog/dog0.jpg,1"),
        ("metadata.csv", "file_name,text\n" + "\n".join(f"{name},about {name}" for name in FOLDERS)),
        ("cat/cat0.xml", "<annotation><object><name>cat</name><bndbox/></object></annotation>"),
        ("cat/cat0.jpg.json", {"title": "cat0.jpg", "views": 3}),
        ("out/predictions.csv", "file,label\ncat0.jpg,tabby\ncat1.jpg,lynx"),
        ("data.yaml", "names: [cat, dog"),
        ("test.txt", "Some notes."),
    ],
)
def test_a_stray_file_changes_nothing(tmp_path, name, content):
    before = check(write_images(tmp_path, *FOLDERS))
    assert check(write(tmp_path, {name: content})) == before


def test_a_column_of_unique_values_is_not_a_label(tmp_path):
    names = [f"{index}.jpg" for index in range(12)]
    rows = "\n".join(f"{name},photo number {name}" for name in names)
    write(write_images(tmp_path / "files", *names), {"metadata.csv": f"file_name,text\n{rows}"})
    write_parquet(tmp_path / "table/train.parquet", {"image": [noise()] * 12, "label": names})
    for folder, column in (("files", "text"), ("table", "label")):
        with pytest.raises(UserError, match=f"Nearly every row .* `{column}`"):
            check(tmp_path / folder)
        assert len(shares(tmp_path / folder, label_column=column)) == 12


def test_kaggles_table_of_class_labels(tmp_path):
    write_images(tmp_path, *(f"train_images/{index}.jpg" for index in range(4)), "test_images/9.jpg")
    write(tmp_path, {"train.csv": "image_id,label\n0.jpg,a\n1.jpg,a\n2.jpg,a\n3.jpg,b"})
    with pytest.raises(UserError, match=r"train.csv: .*Give a table of class labels as the data"):
        check(tmp_path)
    assert shares(tmp_path / "train.csv") == [("a", 0.75), ("b", 0.25)]


@pytest.mark.parametrize(
    "table",
    [
        "ImageId,ClassId,EncodedPixels\na.jpg,2,2 3\na.jpg,10,4 1 11 2\nc.jpg,2,1 1\n",
        "ImageId_ClassId,EncodedPixels\na.jpg_2,2 3\na.jpg_10,4 1 11 2\nb.jpg_2,\nc.jpg_2,1 1\n",
        "ImageId,Damage,EncodedPixels\na.jpg,2,2 3\na.jpg,10,4 1\na.jpg,10,11 2\nc.jpg,2,1 1\n",
        "id;class;rle\na;2.0;2 3\na;10.0;11 2 4 1\nb;NaN;NaN\nc;2.0;1 1\n",
    ],
)
def test_kaggles_runs_count_from_1_down_the_columns(tmp_path, table):
    for seed, name in enumerate(["train_images/a", "train_images/b", "train_images/c", "test_images/a"]):
        write_image(tmp_path / f"{name}.jpg", noise(seed, (3, 4)))
    write(tmp_path, {"train.csv": table, "sample_submission.csv": "ImageId,EncodedPixels\na.jpg,1 1"})
    assert shares(tmp_path) == [("background", 30 / 36), ("2", 3 / 36), ("10", 3 / 36)]
    data = load_masks(tmp_path, {"eval_split": "train"})
    assert masks_of(data)[0] == [[0, 2, 0, 0], [1, 0, 0, 2], [1, 0, 0, 2]]
    with pytest.raises(UserError, match="holds masks"):
        load_labelled(DataOptions(data=str(tmp_path)))


@pytest.mark.parametrize(("runs", "message"), [("0 3", "outside"), ("256 2", "outside"), ("1 2 3", "expected pairs")])
def test_faulty_runs_name_their_line(tmp_path, runs, message):
    write(write_images(tmp_path, "a.jpg", "b.jpg"), {"train.csv": f"img,rle_mask\na.jpg,1 256\nb.jpg,{runs}"})
    with pytest.raises(UserError, match=f"train.csv, line 3: .*{message}"):
        load_masks(tmp_path)


def test_runs_may_be_longer_than_the_csv_modules_limit(tmp_path):
    runs = " ".join(f"{start} 1" for start in range(1, 200 * 200, 2))
    write(tmp_path, {"a.png": noise(0, (200, 200)), "b.png": noise(1, (200, 200))})
    write(tmp_path, {"train.csv": f"ImageId,EncodedPixels\na.png,{runs}\nb.png,{runs}"})
    assert shares(tmp_path) == [("background", 0.5), ("object", 0.5)]


def run_length_set(root, size, order, column="rle", shows_object=True):
    """Three photos with a bright box off the diagonal. Returns the first one's mask."""
    masks, lines = [], [f"image,{column}"]
    for index in range(3):
        mask = np.zeros(size, np.uint8)
        mask[2 + index : 9 + index, 14:26] = 1
        photo = np.asarray(noise(index, size)) // 4 + 150 * mask[..., None] * shows_object
        write_image(root / f"{index}.png", photo.astype(np.uint8))
        flat = np.pad(mask.ravel("C" if order == "rows" else "F"), 1)
        starts, ends = (np.flatnonzero(np.diff(flat)) + 1).reshape(-1, 2).T
        lines.append(f"{index}.png," + " ".join(f"{a} {b - a}" for a, b in zip(starts, ends, strict=True)))
        masks.append(mask.tolist())
    write(root, {"train.csv": "\n".join(lines)})
    return masks


@pytest.mark.parametrize("size", [(24, 40), (40, 30), (32, 32)])
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_the_order_of_runs_is_told_from_the_masks(tmp_path, size, order):
    masks = run_length_set(tmp_path, size, order, column="EncodedPixels")
    assert masks_of(load_masks(tmp_path, {"eval_split": "train"})) == masks


def test_the_order_of_runs_is_asked_for_where_the_masks_do_not_show_it(tmp_path):
    masks = run_length_set(tmp_path, (32, 32), "rows", shows_object=False)
    with pytest.raises(UserError, match="--run_length_order"):
        load_masks(tmp_path)
    assert masks_of(load_masks(tmp_path, {"eval_split": "train", "run_length_order": "rows"})) == masks


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studios_stored_names_and_an_empty_latest_annotation(tmp_path, is_minimal):
    write_images(tmp_path, "IMG 1 (2).jpg", "IMG 1.jpg")
    write(tmp_path, {f"task-{n}-annotation-{n}-by-1-tag-moss-0.png": bands(255, 0, 0, 0) for n in (1, 2)})
    images = {1: "/data/upload/1/0a1b2c3d-IMG_1_2.jpg", 2: "/data/upload/1/1a1b2c3d-IMG_1.jpg"}
    painted = [{"from_name": "tag"}]
    annotations = {1: [{"id": 1, "result": painted}], 2: [{"id": 9, "result": []}, {"id": 2, "result": painted}]}
    tasks = [{"id": n, "data": {"image": images[n]}, "annotations": annotations[n]} for n in images]
    if is_minimal:
        rows = [(1, 1, {"tag": painted}), (2, 9, {}), (2, 2, {"tag": painted})]
        tasks = [{"id": n, "image": images[n], "annotation_id": number, **labels} for n, number, labels in rows]
    rows = load_masks(write(tmp_path, {"project.json": tasks}), {"eval_split": "train"}).rows["train"]
    assert {row["name"]: int(row["mask"].sum()) for row in rows} == {"IMG 1 (2).jpg": 4 * 16, "IMG 1.jpg": 0}


@pytest.mark.parametrize("folder", ["export", "masks"])
def test_label_studios_brush_pngs_need_and_follow_its_json(tmp_path, folder):
    write_images(tmp_path, "images/my wall.jpg", "images/b.jpg", "images/clean.jpg", "images/later.jpg")
    painted = {
        "3-annotation-6-by-1-my-tag-moss-0": bands(255, 255, 255, 255),
        "3-annotation-7-by-1-my-tag-moss-0": bands(255, 255, 40, 0),
        "3-annotation-7-by-1-my-tag-dry-rot-0": bands(0, 255, 0, 0),
        "4-annotation-8-by-me@example.org-my-tag-moss-0": bands(255, 0, 0, 0),
        "4-annotation-8-by-me@example.org-my-tag-moss-1": bands(0, 0, 0, 255),
    }
    write(tmp_path, {f"{folder}/task-{name}.png": mask for name, mask in painted.items()})
    with pytest.raises(UserError, match=r"Label Studio's brush labels.*export the project as JSON"):
        check(tmp_path)
    assert len(load_photos(DataOptions(data=str(tmp_path))).rows["eval"]) == 4
    done = [{"result": [{"from_name": "my-tag", "type": "brushlabels"}]}]
    tasks = [
        {"id": 3, "data": {"image": "/data/upload/1/0a1b2c3d-my%20wall.jpg"}, "annotations": done},
        {"id": 4, "data": {"image": "/data/local-files/?d=set/b.jpg"}, "annotations": done},
        {"id": 5, "data": {"image": "https://example.org/clean.jpg?key=1"}, "annotations": [{"result": []}]},
        {"id": 6, "data": {"image": "later.jpg"}, "annotations": []},
    ]
    write(tmp_path, {"project.json": tasks})
    assert shares(tmp_path) == [("background", 8 / 12), ("dry-rot", 1 / 12), ("moss", 3 / 12)]
    assert masks_of(load_masks(tmp_path, {"eval_split": "train"}))[2] == bands(2, 1, 0, 0).tolist()
    assert "later.jpg" in notices(tmp_path)


@pytest.mark.parametrize(
    ("place", "path", "given"),
    [
        ("proj", "datasets/cracks", "proj"),
        ("proj", "datasets/cracks", "proj/data.yaml"),
        ("proj", "cracks", "proj/data.yaml"),
        ("proj", "/home/gone/proj/datasets/cracks", "proj"),
        ("away", "../proj/datasets/cracks", "away/data.yaml"),
        ("away", "{root}/proj/datasets/cracks", "away"),
    ],
)
def test_only_what_the_yaml_names_is_read(tmp_path, place, path, given):
    yolo_set(tmp_path / "proj/datasets/cracks", "train/a", "train/b", "val/c", "test/unnamed")
    pairs(yolo_set(tmp_path / "proj/datasets/other", "train/x", "val/y"), bands(0, 1, 1, 1))
    settings = f"path: {path.format(root=tmp_path)}\ntrain: images/train\nval: images/val\nnames: [crack]"
    write(tmp_path, {f"{place}/data.yaml": settings})
    assert check(tmp_path / given)["splits"] == {"train": 2, "val": 1}
    assert shares(tmp_path / given) == [("background", 0.75), ("crack", 0.25)]


def test_a_yaml_whose_path_is_wrong_does_not_take_a_sibling(tmp_path):
    yolo_set(tmp_path / "datasets/other", "train/x", "val/y")
    write(tmp_path, {"data.yaml": "path: datasets/cracks\ntrain: images/train\nnames: [crack]"})
    with pytest.raises(UserError, match="`path: datasets/cracks`, but its splits are not there"):
        check(tmp_path)
    yolo_set(tmp_path / "datasets/third", "train/x")
    write(tmp_path, {"data.yaml": "path: /gone\ntrain: images/train\nnames: [crack]"})
    with pytest.raises(UserError, match=r"could mean .*other.*third"):
        check(tmp_path)


def test_a_copied_folder_is_read_and_not_its_original(tmp_path):
    original = yolo_set(tmp_path / "original", "train/a", "val/b")
    write(original, {"data.yaml": f"path: {original}\ntrain: images/train\nval: images/val\nnames: [crack]"})
    copy = yolo_set(shutil.copytree(original, tmp_path / "copy"), "train/new")
    assert check(copy)["splits"] == {"train": 2, "val": 1}


def test_a_validation_split_that_names_the_training_photos_is_held_out_instead(tmp_path):
    yolo_set(tmp_path, "train/a", "train/b", "train/c", "val/d")
    write(tmp_path, {"data.yaml": "train: images/train\nval: images/train\nnames: [crack]"})
    data = load_masks(tmp_path)
    assert [row["name"][:12] for row in data.rows["eval"]] == ["images/train"]
    assert len(data.rows["train"]) == 2
    assert "`val: images/train`" in notices(tmp_path)


@pytest.mark.parametrize("folder", ["masks", "semantic"])
def test_ultralytics_semantic_masks(tmp_path, folder):
    write_images(tmp_path, "images/train/a.jpg", "images/val/b.jpg")
    write(tmp_path, {f"{folder}/train/a.png": bands(0, 1, 2, 2), f"{folder}/val/b.png": bands(0, 0, 3, 2)})
    settings = f"train: images/train\nval: images/val\nmasks_dir: {folder}\nnames: {{0: road, 1: car}}\n"
    write(tmp_path, {"data.yaml": settings + "label_mapping: {-1: ignore_label, 0: ignore_label, 1: 0, 2: 1, 3: 0}"})
    assert shares(tmp_path) == [("road", 0.4), ("car", 0.6)]
    trained = load_masks(tmp_path)
    assert masks_of(load_masks(tmp_path, trained=trained), "eval") == [bands(-100, -100, 0, 1, dtype=int).tolist()]
    with pytest.raises(UserError, match="not valid YAML"):
        check(write(tmp_path, {"data.yaml": settings + "label_mapping: {"}))


@pytest.mark.parametrize(
    ("values", "dtype", "no_data", "expected"),
    [
        ((0, 1, 2, 2), np.uint8, "0", [("1", 1 / 3), ("2", 2 / 3)]),
        ((0, 1, 2, 2), np.uint16, "0", [("1", 1 / 3), ("2", 2 / 3)]),
        ((-9999, 0, 1, 1), np.int16, "-9999", [("0", 1 / 3), ("1", 2 / 3)]),
        ((np.nan, 0, 1, 1), np.float32, "nan", [("0", 1 / 3), ("1", 2 / 3)]),
        ((0, 0, 0, 1), np.uint8, "0", [("0", 0.75), ("1", 0.25)]),
    ],
)
def test_a_geotiff_masks_no_data_is_no_class(tmp_path, values, dtype, no_data, expected):
    (write_images(tmp_path, "images/a.tif", "images/b.tif") / "masks").mkdir()
    for name in "ab":
        tifffile.imwrite(
            tmp_path / f"masks/{name}.tif", bands(*values, dtype=dtype), extratags=[(42113, "s", 0, no_data)]
        )
    assert shares(tmp_path) == expected
    assert "as no data" in notices(tmp_path)
    trained = load_masks(tmp_path)
    assert masks_of(load_masks(tmp_path, trained=trained), "eval")[0] == masks_of(trained)[0]


def test_id2label_beside_parquet_files(tmp_path):
    mask = Image.fromarray(bands(0, 1, 1, 1))
    write_parquet(tmp_path / "masks/data/train.parquet", {"image": [noise()] * 2, "label": [mask] * 2})
    write_parquet(tmp_path / "ids/data/train.parquet", {"image": [noise()] * 4, "label": [0, 1, 1, 1]})
    for folder in ("masks", "ids"):
        write(tmp_path / folder, {"id2label.json": {"0": "sky", "1": "road"}})
        assert shares(tmp_path / folder) == [("sky", 0.25), ("road", 0.75)]


@pytest.mark.parametrize(
    "mask",
    [
        bands(0, 255, 128, 128),
        Image.fromarray(bands(0, 255, 128, 128)).convert("RGB"),
        bands(0, 1, 2, 2),
        paletted(bands(0, 2, 1, 1), [0] * 3, [128] * 3, [255] * 3),
    ],
)
def test_a_labelmap_names_the_masks_values(tmp_path, mask):
    legend = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:255,255,255::\nroad:128,128,128::\n"
    write(pairs(tmp_path, mask, mask), {"labelmap.txt": legend})
    assert shares(tmp_path) == [("background", 0.25), ("car", 0.25), ("road", 0.5)]
    trained = load_masks(tmp_path)
    assert masks_of(load_masks(tmp_path, trained=trained), "eval")[0] == bands(0, 1, 2, 2).tolist()


def test_a_legend_with_every_cell_in_quotes(tmp_path):
    legend = '"name","r","g","b"\n"a","9","9","9"\n"b","0","0","0"'
    write(pairs(tmp_path, *[bands(0, 0, 0, 9)] * 2), {"class_dict.csv": legend})
    assert shares(tmp_path) == [("a", 0.25), ("b", 0.75)]


def test_a_legend_that_does_not_fit_is_not_used(tmp_path):
    write(pairs(tmp_path, bands(0, 1, 2, 2), bands(0, 1, 2, 2)), {"labelmap.txt": "road\ncar"})
    assert [name for name, _ in shares(tmp_path)] == ["0", "1", "2"]
    assert "labelmap.txt is not used" in notices(tmp_path)
    write(tmp_path, {"labelmap.txt": "sky\nroad\ncar"})
    assert load_masks(tmp_path).class_names == ["sky", "road", "car"]


def test_vocs_trainaug_split(tmp_path):
    write_images(tmp_path, *(f"JPEGImages/{name}.jpg" for name in "abc"))
    lists = {"train": "a", "val": "b", "trainaug": "a\n/JPEGImages/c.jpg /SegmentationClassAug/c.png"}
    write(tmp_path, {f"ImageSets/Segmentation/{name}.txt": text for name, text in lists.items()})
    write(tmp_path, {f"SegmentationClass/{name}.png": bands(0, 1, 1, 1) for name in "ab"})
    write(tmp_path, {"SegmentationClassAug/c.png": bands(0, 0, 0, 2)})
    assert check(tmp_path)["problems"] == []
    assert masks_of(load_masks(tmp_path, {"train_split": "trainaug"}))[1] == bands(0, 0, 0, 2).tolist()


def test_predicted_masks_beside_the_users_palette_masks(tmp_path):
    ml.predict(tiny(ml.LocalityViTForSemanticSegmentation), noise()).save(tmp_path / "predicted")
    palette = Image.open(next(tmp_path.glob("predicted/masks/*.png"))).getpalette()
    own = paletted(bands(0, 0, 0, 1), [0, 0, 0], [128, 0, 0])
    pairs(tmp_path / "data", own, paletted(bands(0, 0, 1, 1), palette))
    assert shares(tmp_path / "data") == [("0", 5 / 8), ("1", 3 / 8)]


def test_coco_polygons_from_0_to_1_are_a_problem(tmp_path):
    coco(tmp_path, [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9, 0.1, 0.9]] * 3)
    assert "run from 0 to 1, but must be pixels" in check(tmp_path)["problems"][0]


def test_mostly_unannotated_photos_are_pointed_out(tmp_path):
    coco(tmp_path, [[0, 0, 8, 0, 8, 8, 0, 8]] * 3 + [None] * 9)
    assert "9 of 12 photos have no annotation" in notices(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"data.yaml": "train: train.txt\nnames: [crack]"}])
def test_a_list_of_photos_that_are_missing_is_pointed_out(tmp_path, settings):
    yolo_set(tmp_path, *map(str, range(6)))
    write(tmp_path, {"train.txt": "\n".join(f"./images/{index}.jpg" for index in range(20)), **settings})
    assert notices(tmp_path).count("train.txt lists 20 photos, of which only 6 were found") == 1


def test_split_lists_divide_data_that_has_no_split_folders(tmp_path):
    write(pairs(tmp_path, *[bands(0, 1, 1, 1)] * 4), {"splits/train.txt": "0\n3\n", "splits/val.txt": "1\n3\n"})
    data = load_masks(tmp_path)
    assert [row["name"] for row in data.rows["train"]] == ["images/0.jpg", "images/3.jpg"]
    assert [row["name"] for row in data.rows["eval"]] == ["images/1.jpg"]


def test_an_empty_yaml_is_pointed_out(tmp_path):
    write(yolo_set(tmp_path / "set", "train/a", "val/b"), {"data.yaml": ""})
    assert "data.yaml is empty" in notices(tmp_path / "set")
    with pytest.raises(UserError, match="does not describe a data set"):
        check(write(tmp_path / "away", {"data.yaml": ""}) / "data.yaml")


def test_coco_files_without_annotations_or_with_absurd_values(tmp_path):
    with pytest.raises(UserError, match=r"instances.json has no annotations"):
        check(coco(tmp_path, [None, None]))
    with pytest.raises(UserError, match=r"instances.json.*[Ii]nfinity"):
        check(coco(tmp_path, [[0, 0, 8, 0, 8, 8]] * 2, width=float("inf")))
    with pytest.raises(UserError, match="nested too deeply"):
        check(write(tmp_path, {"instances.json": "[" * 100_000}))


def test_a_zip_with_an_entry_for_its_root(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("/", "")
        for name in FOLDERS:
            archive.write(write_image(tmp_path / "a.jpg"), name)
    assert shares(tmp_path / "set.zip") == [("cat", 0.5), ("dog", 0.5)]


def test_labelmes_mask_corners_bends_and_points(tmp_path):
    patch = base64.b64encode(encoded(Image.new("L", (2, 2), 1))["bytes"]).decode()
    drawn = [
        {"label": "a", "shape_type": "mask", "points": [[0.6, 0.6], [1.6, 1.6]], "mask": patch},
        {"label": "b", "shape_type": "linestrip", "points": [[10, 20], [30, 20], [30, 40]]},
        {"label": "c", "shape_type": "points", "points": [[10, 55], [50, 55]]},
    ]
    write(tmp_path, {"x.png": noise(size=(64, 64)), "x.json": {"shapes": drawn}})
    mask = np.array(masks_of(load_masks(tmp_path, {"eval_split": "train"}))[0])
    assert np.argwhere(mask == 1).tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]
    assert mask[18, 32] == 2  # the outside of the bend
    assert mask[55, [10, 30, 50]].tolist() == [3, 0, 3]
    write(tmp_path, {"x.json": {"shapes": drawn, "imageWidth": float("inf"), "imageHeight": 64}})
    assert "infinity" in check(tmp_path)["problems"][0]
