import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

import modeling_locality as ml
from modeling_locality.core.output_folder import OutputFolder
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.tasks.polygons import coco_annotations, labelme_shapes
from modeling_locality.tasks.prediction_folder import Photo, PredictionFolder
from modeling_locality.tasks.segmentation.predictions import MaskPrediction, MaskWriter
from modeling_locality.tasks.task import PredictionOptions
from tests.support.files import load_masks, masks_of, noise, write_image
from tests.support.models import SEGMENTER, save, tiny

FORMATS = pytest.mark.parametrize("format", ["labelme", "coco"])


def write(folder, masks, names, **options):
    predictions = []
    for index, mask in enumerate(masks):
        photo = np.full((*mask.shape, 3), index, np.uint8)
        predictions.append(MaskPrediction(f"{index}.jpg", mask, names, photo, np.full(mask.shape, 0.8, np.float32)))
    return write_masks(predictions, names, folder, **options)


def write_masks(predictions, names, folder, **options):
    folder = PredictionFolder(OutputFolder(folder), MaskWriter(names, PredictionOptions(**options)), {})
    return folder.add((Photo(each.name, 0), each) for each in predictions)


def read(data):
    loaded = load_labelled(DataOptions(data=str(data), holdout_fraction=0), MaskOptions())
    return loaded.class_names, list(loaded.rows["train"])


def hard_masks():
    rings = np.maximum(*np.abs(np.mgrid[-8:9, -8:9])) % 3
    lines = np.eye(12, 15, dtype=int)
    lines[9] = lines[:, 2] = 2
    corner = np.zeros((5, 5), int)
    corner[0, 0] = 1
    rng = np.random.default_rng(0)
    specks = [rng.choice(3, (30, 41), p=shares) for shares in ([0.4, 0.3, 0.3], [0.1, 0.8, 0.1], [0.3, 0.7, 0])]
    return [mask.astype(np.uint8) for mask in (rings, lines, corner, np.ones((1, 7)), np.zeros((4, 4)), *specks)]


@FORMATS
@pytest.mark.parametrize(
    "names", [["background", "z", "a"], ["sky", "# 1", "=é,"], ["z", "_background_", "a", "unseen"]], ids=str
)
def test_pixels_and_classes_come_back_as_they_were(tmp_path, format, names):
    masks = hard_masks()
    write(tmp_path, masks, names, format=format, save_confidence=True)
    for data in (tmp_path, tmp_path / ("labelme" if format == "labelme" else "annotations.json")):
        found_names, rows = read(data)
        assert found_names == names
        assert [row["mask"].tolist() for row in rows] == [mask.tolist() for mask in masks]


def test_pycocotools_gives_each_pixel_to_one_annotation(tmp_path):
    masks = hard_masks()
    coco = COCO(write(tmp_path, masks, ["a", "b", "c"], format="coco") / "annotations.json")
    for image, mask in zip(coco.dataset["images"], masks, strict=True):
        assert image["file_name"] == f"{image['id'] - 1}.png"  # CVAT knows a photo by its name alone
        assert Image.open(tmp_path / "coco" / image["file_name"]).size == mask.shape[::-1]
        annotations = coco.imgToAnns[image["id"]]
        assert np.array_equal(sum(coco.annToMask(each) * each["category_id"] for each in annotations), mask + 1)
        assert sum(each["area"] for each in annotations) == mask.size


def test_straight_edges_have_no_vertices_and_the_background_is_drawn_only_in_holes():
    mask = np.zeros((60, 60), np.uint8)
    mask[10:50, 20:55] = 1
    mask[30, 30] = 0
    shapes = labelme_shapes(mask, ["background", "box"], "a")
    assert [(shape["label"], len(shape["points"])) for shape in shapes] == [("box", 8), ("background", 4)]
    [annotation] = coco_annotations(mask, ["background", "box"], "a")
    assert (annotation["bbox"], annotation["area"]) == ([20, 10, 35, 40], 35 * 40 - 1)


@FORMATS
def test_large_masks_get_few_vertices_and_keep_small_regions(tmp_path, format):
    y, x = np.mgrid[:900, :1200]
    mask = (y > 450 + 100 * np.sin(x / 90)).astype(np.uint8)
    mask[np.hypot(x - 600, y - 450) < 200] = 2
    mask[450:453, 600:604] = 0
    mask[20, 20] = 1
    mask[np.arange(50, 250), np.arange(200) // 3 + 100] = 2
    names = ["sky", "hill", "sun"]
    found = read(write(tmp_path, [mask], names, format=format))[1][0]["mask"].numpy()
    assert (found == mask).mean() >= 0.995
    assert np.array_equal(found[440:460, 590:610], mask[440:460, 590:610])
    assert np.array_equal(found[2:250, 2:200], mask[2:250, 2:200])
    assert sum(len(shape["points"]) for shape in labelme_shapes(mask, names, "a")[:3]) < 200
    assert (found == -100).mean() < {"labelme": 1e-3, "coco": 1e-5}[format]  # the gaps between neighbours


@FORMATS
@pytest.mark.parametrize("width", [2, 6, 20])
def test_a_thin_crack_in_a_large_mask_keeps_its_shape(tmp_path, format, width):
    picture = Image.new("L", (2000, 1500))
    pen = ImageDraw.Draw(picture)
    pen.ellipse([300, 50, 900, 450], 2)
    heights = 900 + np.random.default_rng(0).normal(0, 6, 200).cumsum()
    pen.line(list(zip(range(0, 2000, 10), heights, strict=True)), 1, width, "curve")
    mask = np.array(picture)
    names = ["background", "crack", "stain"]
    found = read(write(tmp_path, [mask], names, format=format))[1][0]["mask"].numpy()
    for class_id in range(3):
        in_found, in_mask = found == class_id, mask == class_id
        assert (in_found & in_mask).sum() / (in_found | in_mask).sum() >= 0.95
    [stain] = [shape for shape in labelme_shapes(mask, names, "a") if shape["label"] == "stain"]
    assert len(stain["points"]) < 100  # the crack does not cost the other classes their few vertices


def test_each_region_has_a_row(tmp_path):
    mask = np.array([[0, 1, 0, 0, 1], [0, 0, 1, 0, 0], [2, 2, 0, 0, 0]], np.uint8)
    confidence = np.linspace(0.3, 1, 15, dtype=np.float32).reshape(3, 5)
    names = ["background", "crack", "=hole"]
    write_masks([MaskPrediction("a.jpg", mask, names, np.zeros((3, 5, 3), np.uint8), confidence)], names, tmp_path)
    assert (tmp_path / "regions.csv").read_text().splitlines() == [
        "file,label,area,x,y,width,height,confidence",
        "a.jpg,crack,2,1,0,2,2,0.5",
        "a.jpg,crack,1,4,0,1,1,0.5",
        "a.jpg,'=hole,2,0,2,2,1,0.825",
    ]


def test_outlines_stay_exact_if_simpler_ones_would_lose_too_much(tmp_path):
    y, x = np.mgrid[:60, :500]
    mask = ((y + np.random.default_rng(0).integers(2, size=500)[x]) // 6 % 2).astype(np.uint8)
    write(tmp_path, [mask], ["a", "b"], format="labelme")
    assert np.array_equal(read(tmp_path)[1][0]["mask"], mask)


@pytest.mark.parametrize(
    ("model", "sparse", "names", "by_hand", "predicted"),
    [
        ("background road sky", False, "background road sky car", "background", "background"),
        ("background road sky", True, "background road sky car", None, "background"),
        ("sky _background_ road", False, "sky _background_ road car", "_background_", "_background_"),
        ("sky road", False, "background sky road car", "background", None),
        ("sky road", True, "sky road car", None, None),
    ],
)
def test_each_file_keeps_its_own_meaning_of_unmarked_pixels(tmp_path, model, sparse, names, by_hand, predicted):
    clicks = [{"label": "car", "shape_type": "line", "points": [[3, 5], [7, 5]]}]
    clicks.append({"label": "sky", "shape_type": "point", "points": [[25, 5]]})
    write_image(tmp_path / "labelled/a.jpg", noise(size=(32, 32)))
    (tmp_path / "labelled/a.json").write_text(json.dumps({"shapes": clicks}))
    mask = np.full((32, 32), model.split().index("sky"), np.uint8)
    mask[16:] = model.split().index("road")
    path = write(tmp_path / "guessed", [mask], model.split(), format="labelme") / "labelme/0.json"
    content = json.loads(path.read_text())
    content["shapes"] = [shape for shape in content["shapes"] if shape["label"] == "sky"] * 3
    path.write_text(json.dumps(content))

    def labels_in(folder):
        data = load_masks(folder, {"holdout_fraction": 0}, sparse_labels=sparse)
        assert data.class_names == names.split()
        assert ("--sparse_labels" in str(data.notices)) != sparse
        name_of = dict(enumerate(data.class_names))
        return [[name_of.get(mask[5][5]), name_of.get(mask[30][5])] for mask in masks_of(data)]

    expected = [["sky", predicted], ["car", by_hand]]
    assert labels_in(tmp_path) == expected
    shutil.copytree(path.parent, tmp_path / "labelled", dirs_exist_ok=True)
    assert labels_in(tmp_path / "labelled") == expected


@pytest.mark.parametrize("folder", ["labelled", "photos"])
def test_the_copies_count_as_the_photos_that_they_were_made_from(tmp_path, folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    photos = tmp_path / "photos"
    plain = write_image(photos / "plain.jpg", noise(0, (20, 28)))
    turned = write_image(photos / "turned.jpg", noise(1, (20, 28)), exif=exif)
    other = write_image(photos / "other.jpg", noise(2, (20, 28)))
    model = save(tiny(SEGMENTER), tmp_path / "model")
    predictions = [
        replace(each, mask=np.eye(*each.mask.shape, dtype=np.uint8)) for each in ml.predict(model, [plain, turned])
    ]
    write_masks(predictions, ["a", "b"], tmp_path / "guessed", format="labelme")
    labelled = shutil.copytree(tmp_path / "guessed/labelme", tmp_path / folder, dirs_exist_ok=True)
    for path in labelled.rglob("*.json"):  # Until a person corrects them, they are only guesses.
        content = json.loads(path.read_text())
        path.write_text(json.dumps(content | {"shapes": content["shapes"] * 2}))

    data = load_labelled(DataOptions(data=str(labelled), holdout_fraction=0), MaskOptions(), unlabeled_data=str(photos))
    assert [row["name"] for row in data.unlabeled] == ["other.jpg"]
    assert ml.suggest(model, photos, count=1, data=labelled) == [other]
    with pytest.raises(ml.UserError, match="only 1 unlabelled"):
        ml.suggest(model, photos, count=2, data=labelled)


@FORMATS
def test_more_regions_than_we_read_become_masks(tmp_path, caplog, format):
    mask = (np.indices((110, 110)).sum(0) % 2 * 299).astype(np.uint16)
    write(tmp_path, [mask], [f"class {index}" for index in range(300)], format=format)
    assert "one mask per class" in caplog.text
    assert read(tmp_path)[1][0]["mask"].tolist() == mask.tolist()


def test_corrections_are_read_and_never_overwritten(cli, tmp_path):
    write(tmp_path, hard_masks()[:2], ["c", "b", "a"], format="labelme")
    path = tmp_path / "labelme/0.json"
    shapes = [{"label": "new", "shape_type": "rectangle", "points": [[0, 0], [16, 0]]}]
    corrected = json.dumps(json.loads(path.read_text()) | {"shapes": shapes})
    path.write_text(corrected)
    names, rows = read(tmp_path)
    assert names == ["c", "b", "a", "new"]
    assert rows[0]["mask"][:, 0].tolist() == [3] + [-100] * 16
    model = save(tiny(SEGMENTER), tmp_path / "model")
    assert "0.json" in cli("predict", model, "demo:photos", "--output_dir", tmp_path, "--format", "labelme", status=2)
    assert path.read_text() == corrected


def test_a_corrected_coco_file_is_never_overwritten(tmp_path):
    path = write(tmp_path, hard_masks()[:1], ["a", "b", "c"], format="coco") / "annotations.json"
    path.write_text("{}")
    with pytest.raises(ml.UserError, match=r"annotations\.json"):
        write(tmp_path, hard_masks()[:1], ["a", "b", "c"], format="coco")
    assert path.read_text() == "{}"


@FORMATS
def test_awkward_photos_go_round_the_loop(cli, tmp_path, format):
    (tmp_path / "photos/sub").mkdir(parents=True)
    rng = np.random.default_rng(0)
    photo = Image.fromarray(rng.integers(256, size=(20, 28, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.save(tmp_path / "photos/a.jpg", exif=exif)
    photo.save(tmp_path / "photos/a.png")
    Image.fromarray(rng.integers(2**16, size=(20, 28), dtype=np.uint16)).save(tmp_path / "photos/sub/a.tif")
    photos = shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "photos")
    model = save(tiny(SEGMENTER, id2label={0: "sky", 1: "road", 2: "car"}), tmp_path / "model")
    guessed = tmp_path / "guessed"
    for _ in range(2):
        cli("predict", model, photos, "--output_dir", guessed, "--format", format, "--save_confidence")

    expected = {each.photo.tobytes(): each.mask.tolist() for each in ml.predict(model, photos)}
    found = {row["image"].permute(1, 2, 0).numpy().tobytes(): row["mask"].tolist() for row in read(guessed)[1]}
    assert len(found) == 3 and found == expected
    for path in guessed.glob("labelme/**/*.json"):
        content = json.loads(path.read_text())
        assert Image.open(path.parent / content["imagePath"]).size == (content["imageWidth"], content["imageHeight"])
    run = ml.train(
        "segmentation/probe", model=str(model), data=str(guessed), max_steps=1, output_dir=str(tmp_path / "run")
    )
    assert json.loads((run.folder / "config.json").read_text())["id2label"] == {"0": "sky", "1": "road", "2": "car"}


def test_the_table_and_the_confidence_picture(tmp_path):
    write(tmp_path, [np.array([[0, 0, 0, 2]], np.uint8)], ["file", "=a,b", "file"], save_confidence=True)
    header, row = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header[:7] == ["file", "mean_confidence", "doubt", "pixels_file", "share_file", "pixels_=a,b", "share_=a,b"]
    assert header[7:] == ["pixels_file (2)", "share_file (2)"]
    assert row == ["0.jpg", "0.8", "1.0", "3", "0.75", "0", "0.0", "1", "0.25"]
    assert np.array(Image.open(tmp_path / "confidence/0.png")).tolist() == [[204] * 4]


@pytest.mark.parametrize(("side", "names"), [(20, ["background", "crack"]), (100, ["road", "crack"])])
def test_the_background_does_not_swamp_the_doubt(side, names):
    mask = np.zeros((side, side), np.uint8)
    confidence = np.full(mask.shape, 0.99, np.float32)
    prediction = MaskPrediction("a", mask, names, None, confidence)
    assert prediction.doubt == 0
    mask[0, :16] = 1
    confidence[0, 12:20] = 0.7  # four pixels of the crack, and four that may continue it
    assert prediction.doubt == 8 / 20


def test_the_confidence_is_the_winners_probability(tmp_path):
    model = tiny(SEGMENTER)
    processor = ml.LocalityImageProcessor(do_resize=False)
    folder = save(model, tmp_path, processor)
    photo = noise(size=(21, 30))
    pixel_values = processor(photo, return_tensors="pt").pixel_values
    with torch.no_grad():
        expected = model(pixel_values).logits[0].softmax(0).amax(0).numpy()
    for images, options in ((photo, {}), (photo, {"tile_size": 64}), (pixel_values, {})):
        [prediction] = ml.predict(folder, images, **options)
        np.testing.assert_allclose(prediction.confidence, expected, atol=1e-5)
    [smaller] = ml.predict(folder, photo, input_size=12)
    assert smaller.confidence.shape == expected.shape


def test_outputs_that_cannot_be_written_are_refused_first(cli, tmp_path):
    classifier = save(tiny(), tmp_path / "classifier")
    for flag in ("--format=coco", "--save_confidence"):
        assert "segmenters" in cli("predict", classifier, "missing/", "--output_dir", tmp_path / "out", flag, status=2)
    with pytest.raises(ml.UserError, match="segmenters"):
        ml.predict(classifier, noise()).save(tmp_path / "out", format="labelme")
    with pytest.raises(ml.UserError, match="one of labelme, coco"):
        ml.predict(tiny(SEGMENTER), noise()).save(tmp_path / "out", format="yolo")
    assert not (tmp_path / "out").exists()
