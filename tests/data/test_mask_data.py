import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from modeling_locality import LocalityImageProcessor
from modeling_locality.core.errors import UserError
from modeling_locality.data.classes.class_files import read_class_names, read_color_map
from modeling_locality.data.labels import Trained
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions, MaskOptions
from modeling_locality.transforms.segmentation_collator import SegmentationCollator
from tests.support.files import noise, write_image, write_images, write_parquet

IGNORE = -100
MASK = np.tile(np.array([0, 1], np.uint8), (16, 8))


def load(path, data=None, **options):
    return load_labelled(DataOptions(data=str(path), **data or {}), MaskOptions(**options))


def write_pairs(root, *masks):
    """The first mask is for training and the last for validation."""
    for split, mask in (("train", masks[0]), ("val", masks[-1])):
        mask = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
        write_image(root / f"images/{split}/a.jpg", noise(size=mask.size[::-1]))
        write_image(root / f"masks/{split}/a.png", mask)
    return root


def ids(data, key="train"):
    return data.rows[key][0]["mask"].flatten().tolist()


def line(*values, dtype=np.uint8):
    return np.array([values], dtype)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/{split}/{stem}.jpg", "masks/{split}/{stem}.png"),
        ("{split}/Images/{stem}.JPG", "{split}/Labels/{stem}.PNG"),
        ("{split}/{stem}.png", "{split}annot/{stem}.png"),
        ("{split}/{stem}.png", "{split}_labels/{stem}_L.png"),
        ("{split}_images/{stem}.jpg", "{split}_masks/{stem}_mask.png"),
        ("{split}/{stem}.jpg", "{split}/{stem}_mask.png"),
        ("coco/images/{split}2017/{stem}.jpg", "coco/annotations/{split}2017/{stem}.png"),
        ("img_dir/{split}/city/{stem}.jpg", "ann_dir/{split}/city/{stem}.png"),
    ],
)
def test_layouts(tmp_path, photo, mask):
    for split, stems in (("train", ["a.1", "b"]), ("val", ["b"])):
        for value, stem in enumerate(stems, 1 + 2 * (split == "val")):
            write_image(tmp_path / photo.format(split=split, stem=stem))
            write_image(tmp_path / mask.format(split=split, stem=stem), MASK * value)
    data = load(tmp_path)
    assert [[int(row["mask"].max()) for row in data.rows[key]] for key in ("train", "eval")] == [[1, 2], [3]]


def test_images_and_masks_are_never_two_classes_and_orphans_are_named(tmp_path):
    write_images(tmp_path, "images/a.jpg", "images/b.jpg", "images/lonely.jpg")
    for stem in ("a", "b", "stray"):
        write_image(tmp_path / f"masks/{stem}.png", MASK)
    with pytest.raises(UserError, match="holds masks"):
        load_labelled(DataOptions(data=str(tmp_path)))
    with pytest.raises(UserError, match=r"(?s)stray.png has no photo.*lonely.jpg has no mask"):
        load(tmp_path)


def test_classes_called_mask_and_no_mask_are_classes(tmp_path):
    write_images(tmp_path, "mask/1.png", "no_mask/1.png")
    assert load_labelled(DataOptions(data=str(tmp_path))).class_names == ["mask", "no_mask"]


def test_vocs_layout(tmp_path):
    root = write_images(
        tmp_path / "VOCdevkit/VOC2012", *(f"JPEGImages/{stem}.jpg" for stem in "abc"), "SegmentationObject/a.png"
    )
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for name, stems in (("train", "a"), ("val", "b"), ("trainval", "ab")):
        (root / f"ImageSets/Segmentation/{name}.txt").write_text("\r\n".join(stems))
        write_image(root / f"SegmentationClass/{stems[0]}.png", MASK * 15)
    data = load(tmp_path)
    assert data.class_names[15] == "person"
    assert [len(rows) for rows in data.rows.values()] == [1, 1]


def test_ade20ks_layout_reduces_labels_once_and_only_on_request(tmp_path):
    for split in ("training", "validation"):
        write_image(tmp_path / f"ADEChallengeData2016/images/{split}/a.jpg", noise(size=(1, 4)))
        write_image(tmp_path / f"ADEChallengeData2016/annotations/{split}/a.png", line(0, 1, 150, 255))
    assert ids(load(tmp_path)) == [0, 1, 150, IGNORE]
    data = load(tmp_path, reduce_labels=True)
    assert ids(data) == ids(data) == ids(data, "eval") == [IGNORE, 0, 149, IGNORE]
    assert len(data.class_names) == 150


def test_raw_coco_stuff_ids(tmp_path):
    data = load(write_pairs(tmp_path, line(0, 10, 12, 91, 181, 255)), label_map="coco_stuff")
    assert ids(data) == [0, 10, 11, 80, 170, IGNORE]
    assert len(data.class_names) == 171


def test_0_and_255_become_two_classes_for_the_whole_set(tmp_path, caplog):
    assert ids(load(write_pairs(tmp_path / "binary", line(0, 255), line(255, 255))), "eval") == [1, 1]
    assert "255 is read as class 1" in caplog.text
    assert ids(load(write_pairs(tmp_path / "ids", line(0, 255), line(0, 1)))) == [0, IGNORE]


def rescore(root, trained, **options):
    known = {"trained": Trained(classes=trained.class_names, mask_format=trained.mask_format)}
    return ids(load_labelled(DataOptions(data=str(root)), MaskOptions(**options), with_train=False, **known), "eval")


@pytest.mark.parametrize(("first", "second", "cure"), [(1, 255, "threshold"), (255, 1, "compact")])
def test_scoring_two_class_masks_of_the_other_encoding_is_refused_with_a_cure(tmp_path, first, second, cure):
    trained, other = load(write_pairs(tmp_path / "a", line(0, first))), write_pairs(tmp_path / "b", line(0, second))
    with pytest.raises(UserError, match=f"label_map {cure}"):
        rescore(other, trained)
    assert rescore(other, trained, label_map=cure) == [0, 1]


def test_an_ignore_index_at_scoring_adds_to_the_saved_format(tmp_path):
    trained = load(write_pairs(tmp_path, line(0, 1, 2, 3)), reduce_labels=True)
    assert rescore(tmp_path, trained, ignore_index=3) == [IGNORE, 0, 1, IGNORE]


def test_masks_with_one_class_are_refused(tmp_path):
    with pytest.raises(UserError, match="single class"):
        load(write_pairs(tmp_path, line(0, 255)), ignore_index=255)


def test_blurred_binary_masks_ask_for_a_threshold(tmp_path):
    write_pairs(tmp_path, line(0, 0, 3, 100, 140, 252, 255, 255))
    with pytest.raises(UserError, match="label_map threshold"):
        load(tmp_path)
    assert ids(load(tmp_path, label_map="threshold")) == [0, 0, 0, 0, 1, 1, 1, 1]


def test_palette_sixteen_bit_and_grey_rgb_masks_keep_their_ids(tmp_path):
    palette = Image.fromarray(line(0, 1, 15, 255))
    palette.putpalette(np.random.default_rng(0).bytes(768))
    assert ids(load(write_pairs(tmp_path / "palette", palette))) == [0, 1, 15, IGNORE]
    assert ids(load(write_pairs(tmp_path / "deep", line(0, 255, 300, dtype=np.uint16)))) == [0, 255, 300]
    assert ids(load(write_pairs(tmp_path / "grey", Image.fromarray(line(0, 2, 1)).convert("RGB")))) == [0, 2, 1]


def test_colour_masks_need_a_colour_map(tmp_path):
    write_pairs(tmp_path / "data", line((128, 128, 128), (9, 200, 9), (0, 0, 0)))
    with pytest.raises(UserError, match=r"a.png holds #09c809.*--color_map"):
        load(tmp_path / "data")
    (colors := tmp_path / "colors.csv").write_text("name,r,g,b\ngrass,9,200,9\nsky,128,128,128\nvoid,0,0,0\n")
    data = load(tmp_path / "data", color_map=str(colors), ignore_index=2)
    assert (ids(data), data.class_names) == ([1, 0, IGNORE], ["grass", "sky"])
    assert rescore(tmp_path / "data", data, color_map=str(colors), ignore_index=2) == [1, 0, IGNORE]


@pytest.mark.parametrize(
    "text",
    [
        "9 200 9\ttall grass",
        "tall grass;9;200;9",
        "tall grass #09C809",
        "tall grass: (9, 200, 9)",
        "tall grass:9,200,9::",
    ],
)
def test_colour_map_spellings(tmp_path, text):
    (tmp_path / "colors.txt").write_text(text)
    assert read_color_map(str(tmp_path / "colors.txt")) == (["tall grass"], [0x109C809])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffsky\r\n\r\nNA\r\n"),
        ("a.txt", "1: NA\n0: sky"),
        ("a.json", '{"1": "NA", "0": "sky"}'),
        ("a.json", '{"NA": 1, "sky": 0}'),
    ],
)
def test_class_name_files(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_class_names(tmp_path / name) == ["sky", "NA"]


@pytest.mark.parametrize(
    "text",
    [
        '"B";"Name";"note";"G";"R"\n"3";"a";"x";"2";"1"\n"6";"b";"";"5";"4"',
        "id,name,hex\n1,b,#040506\n0,a,#010203",
        "1 b 4 5 6\n0 a 1 2 3",
    ],
)
def test_colour_maps_follow_their_headers_and_ids(tmp_path, text):
    (tmp_path / "colors.csv").write_text(text)
    assert read_color_map(str(tmp_path / "colors.csv")) == (["a", "b"], [0x1010203, 0x1040506])


def test_hub_masks_in_vocs_colours(tmp_path):
    mask = Image.fromarray(line((0, 0, 0), (192, 128, 128), (224, 224, 192)))
    for split in ("train", "val"):
        write_parquet(tmp_path / f"{split}.parquet", {"image": [noise(size=(1, 3))], "mask": [mask]})
    data = load(tmp_path)
    assert (ids(data), len(data.class_names)) == ([0, 15, IGNORE], 21)


def test_an_id_outside_the_classes_names_the_file_and_the_flag(tmp_path):
    write_pairs(tmp_path, line(0, 1), line(0, 11))
    with pytest.raises(UserError, match=r"val/a.png holds 11.*--ignore_index 11"):
        load(tmp_path, {"class_names": ["a", "b"]})
    assert ids(load(tmp_path, {"class_names": ["a", "b"]}, ignore_index=11), "eval") == [0, IGNORE]


def test_masks_match_the_upright_photo_and_a_mismatch_is_never_resized(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = np.zeros((2, 4, 3), np.uint8)
    stored[0, 0] = 255  # the top right corner, once upright
    for name, shape in (("upright", (4, 2)), ("stored", (2, 4))):
        for split in ("train", "val"):
            write_image(tmp_path / name / f"images/{split}/a.png", stored, exif=exif)
            write_image(tmp_path / name / f"masks/{split}/a.png", np.eye(*shape, dtype=np.uint8))
    assert load(tmp_path / "upright").rows["train"][0]["image"][0].nonzero().tolist() == [[0, 1]]
    with pytest.raises(UserError, match=r"is 2x4 but its mask is 4x2.*--ignore_exif"):
        load(tmp_path / "stored")
    assert load(tmp_path / "stored", {"ignore_exif": True}).rows["train"][0]["image"].shape == (3, 2, 4)


@given(
    seed=st.integers(0, 10_000), input_size=st.sampled_from([None, {"shortest_edge": 30}, {"height": 40, "width": 20}])
)
def test_augmentation_invents_no_ids_and_keeps_the_mask_on_its_photo(seed, input_size):
    mask = torch.full((48, 64), 4, dtype=torch.int16)
    mask[10:30, 5:40] = 6
    processor = LocalityImageProcessor(
        do_resize=bool(input_size), size=input_size, do_rescale=False, do_normalize=False
    )
    row = {"image": ((mask == 6) * 200).byte().expand(3, -1, -1), "mask": mask, "sample_seed": seed}
    assert set(SegmentationCollator(image_processor=processor, crop_size=32)([row])["labels"].unique().tolist()) <= {
        4,
        6,
        IGNORE,
    }
    batch = SegmentationCollator(image_processor=processor, crop_size=32, auto_augment=None)([row])
    brightness, labels = batch["pixel_values"][0, 0], batch["labels"][0]
    assert (labels[brightness > 130] == 6).all()
    assert (labels[brightness < 15] != 6).all()
