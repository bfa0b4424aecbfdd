import unicodedata
import zipfile

import datasets
import pytest
from PIL import Image

from modeling_locality.core.errors import UserError
from modeling_locality.data.labels import Trained
from modeling_locality.data.loading import load_for_pretraining, load_labelled, load_photos
from modeling_locality.data.options import DataOptions
from modeling_locality.data.sources import listing
from tests.support.files import noise, write_image, write_images, write_parquet


def load(path, **options):
    return load_labelled(DataOptions(data=str(path), **options))


def labels(data, *keys):
    return {row["name"]: data.class_names[row["label"]] for key in keys or data.rows for row in data.rows[key]}


def test_split_words_in_class_and_file_names_are_just_names(tmp_path):
    names = ("train/train/a.png", "train/test_tube/test_01.png", "test/train/b.png", "test/test_tube/train.png")
    data = load(write_images(tmp_path, *names))
    assert labels(data, "train") == {names[0]: "train", names[1]: "test_tube"}
    assert labels(data, "eval") == {names[2]: "train", names[3]: "test_tube"}


def test_without_splits_a_class_called_train_is_a_class_and_a_tenth_is_held_out(tmp_path, caplog):
    write_images(
        tmp_path, *(f"{name}/test_{index}.png" for name in ("train", "test", "__bus__") for index in range(10))
    )
    data = load(tmp_path)
    assert data.class_names == ["__bus__", "test", "train"]
    assert (len(data.rows["train"]), len(data.rows["eval"]), len(labels(data))) == (27, 3, 30)
    assert "held out" in caplog.text
    assert labels(load(tmp_path), "eval") == labels(data, "eval")


def test_new_files_leave_the_trained_ones_out_of_the_held_out_share(tmp_path):
    write_images(tmp_path, *(f"{name}/{index}.png" for name in "ab" for index in range(25)))
    trained = labels(load(tmp_path), "train")
    assert not labels(load(write_images(tmp_path, "a/00.png")), "eval").keys() & trained.keys()


@pytest.mark.parametrize("folder", ["{0}_images", "seg_{0}/seg_{0}", "{0}/{0}"])
def test_splits_with_longer_names_are_not_classes(tmp_path, folder):
    names = (f"{folder.format(split)}/{name}/1.png" for split in ("train", "test") for name in ("cat", "dog"))
    data = load(write_images(tmp_path, *names))
    assert (data.class_names, data.eval_name) == (["cat", "dog"], "test")


def test_a_models_classes_can_be_called_otherwise_in_the_data(tmp_path):
    write_images(tmp_path, "val/n1/1.png", "val/crane/1.png")

    def ids(**options):
        given = DataOptions(data=str(tmp_path), **options)
        return [
            row["label"]
            for row in load_labelled(given, with_train=False, trained=Trained(classes=["crane", "n1", "crane"])).rows[
                "eval"
            ]
        ]

    assert ids(class_names=["crane", "n1", "n2"]) == [0, 1]
    with pytest.raises(UserError, match="Two classes are called 'crane'"):
        ids()


def test_hub_images_inside_an_archive(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.write(write_image(tmp_path / "a.png"), "a.png")
    rows = {"image": [{"bytes": None, "path": f"zip://a.png::{tmp_path}/train.zip"}] * 2, "label": ["x", "y"]}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": datasets.Dataset.from_dict(rows)})
    assert load("user/name").rows["train"][0]["image"].shape == (3, 16, 16)


def test_a_class_missing_from_a_split_keeps_its_id(tmp_path):
    data = load(write_images(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/a/1.png", "val/c/1.png"))
    assert [row["label"] for row in data.rows["eval"]] == [0, 2]


def test_any_letter_case_accents_spaces_and_litter(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café au lait")
    write_images(tmp_path / "my data", "Train/café au lait/一 1.JPG", "Train/10/x.WebP", f"Val/{decomposed}/y.Jpeg")
    for litter in (
        "Train/.DS_Store",
        "Train/10/._x.jpg",
        "Train/10/Thumbs.db",
        "__MACOSX/Train/10/x.jpg",
        ".ipynb_checkpoints/x.png",
    ):
        (path := tmp_path / "my data" / litter).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"junk")
    data = load(tmp_path)
    assert (data.class_names, data.eval_name, len(labels(data))) == (["10", "café au lait"], "Val", 3)


def test_numbered_classes_sort_by_value(tmp_path):
    assert load(write_images(tmp_path, "1/a.png", "10/a.png", "2/a.png")).class_names == ["1", "2", "10"]


def test_a_split_with_another_name_is_kept_apart(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "holdout/a/2.png")
    assert labels(load(tmp_path, eval_split="holdout"), "eval") == {"holdout/a/2.png": "a"}
    with pytest.raises(UserError, match="holdout, train"):
        load(tmp_path, eval_split="final")


@pytest.mark.parametrize("folder", ["test", "test/unknown", "test/test"])
def test_an_unlabelled_test_split_is_not_scored(tmp_path, folder):
    data = load(write_images(tmp_path, "train/a/1.png", "train/b/1.png", f"{folder}/1.png"))
    assert data.class_names == ["a", "b"]
    assert "held out" in data.eval_name


def test_tiny_imagenets_own_layout(tmp_path):
    names = ("train/n01/images/a.JPEG", "train/n02/images/b.JPEG", "val/images/val_0.JPEG", "test/images/t.JPEG")
    write_images(tmp_path / "tiny-imagenet-200", *names)
    (tmp_path / "tiny-imagenet-200/val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t1\t2\t3\n")
    data = load(tmp_path)
    assert data.class_names == ["n01", "n02"]
    assert list(labels(data, "eval").values()) == ["n02"]


def test_unreadable_images_are_named_first_and_skipped_only_on_request(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "train/b/cut.jpg", "test/a/1.png")
    (cut := tmp_path / "train/b/cut.jpg").write_bytes(cut.read_bytes()[:-150])
    (tmp_path / "test/a/empty.png").touch()
    with pytest.raises(UserError, match=r"(?s)skip_bad_files.*cut.jpg.*empty.png"):
        load(tmp_path)
    assert len(labels(load(tmp_path, skip_bad_files=True))) == 3


def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    write_image(tmp_path / "huge.png", Image.new("1", (14_000, 14_000)))
    with pytest.raises(UserError, match=r"huge.png.*exceeds limit"):
        load_photos(DataOptions(data=str(tmp_path)))


def test_a_subset_is_fixed_and_not_just_the_first_class(tmp_path):
    write_images(tmp_path, *(f"train/{name}/{index}.png" for name in "ab" for index in range(10)), "test/a/1.png")
    assert set(labels(load(tmp_path, max_train_samples=6), "train").values()) == {"a", "b"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", b"file_name,label\nimg/a.png,007\nimg/b.png,NA\n"),
        ("Metadata.CSV", b"\xef\xbb\xbfFile Name;LABEL\r\nimg\\A.PNG; 007 \r\n\r\n./img/b.png;NA\r\n;\r\n"),
        ("metadata.csv", "My labels\n\nlabel\tfile_name\n007\ta.png\nNA\tb.png".encode("utf-16")),
        ("metadata.jsonl", b'{"file_name": "img/a.png", "label": "007"}\n\n{"File_Name": "img/b.png", "Label": "NA"}'),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, content):
    (write_images(tmp_path, "img/a.png", "img/b.png") / name).write_bytes(content)
    assert labels(load(tmp_path)) == {"img/a.png": "007", "img/b.png": "NA"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file_name,label\na.png,x\nb.png,y\nc.png,y\n", "line 4: there is no image 'c.png'"),
        (b"file_name,label\na.png,x\n", "b.png has no label"),
        (b"file_name,label\na.png,x\nb.png,y\na.png,y\n", "line 4: a.png is listed again"),
        (b"file_name,label\na.png,cat\nb.png,Cat\n", "differ only in case"),
        (b"file_name,label\na.png,cat\nb.png,cat.\n", "full stop"),
        (b"file_name,label\na.png,x\nb.png,y,z\n", "line 3, has more cells"),
        (b'file_name,label\na.png,"x\nb.png,y\n', "quote that is not closed"),
        (b"file_name,kind,size\na.png,x,1\n", "--label_column"),
        (b"a.png,x\nb.png,y\n", "needs a header"),
        (b"file_name,label\na.png,caf\xe9\n", "line 2, is not UTF-8"),
    ],
)
def test_ambiguous_label_files_name_the_cause(tmp_path, content, message):
    (write_images(tmp_path, "a.png", "b.png") / "metadata.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_a_split_column_and_metadata_per_split(tmp_path):
    (write_images(tmp_path / "one", "a.png", "b.png", "c.png") / "metadata.csv").write_text(
        "file_name,label,split\na.png,x,train\nb.png,y,Train\nc.png,y,val\n"
    )
    assert labels(load(tmp_path / "one"), "eval") == {"c.png": "y"}
    root = write_images(tmp_path / "two", "train/a.png", "train/b.png", "test/a.png")
    (root / "train/metadata.csv").write_text("file_name,label\na.png,x\nb.png,y\n")
    (root / "test/metadata.csv").write_text("file_name,label\na.png,y\n")
    assert labels(load(root), "eval") == {"test/a.png": "y"}


def test_a_zip_reads_like_its_folder(tmp_path):
    root = write_images(tmp_path / "set", "train/é/1.png", "train/b/1.png", "val/b/1.png")
    with zipfile.ZipFile(tmp_path / "set.ZIP", "w") as archive:
        for path in root.rglob("*.png"):
            archive.write(path, path.relative_to(tmp_path))
        archive.writestr("__MACOSX/set/._1.png", "junk")
    assert sorted(labels(load(tmp_path / "set.ZIP")).values()) == ["b", "b", "é"]


@pytest.mark.parametrize("name", ["../escaped.png", "/escaped.png", "a\\..\\..\\escaped.png"])
def test_a_zip_cannot_write_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(name, "x")
    with pytest.raises(UserError, match="outside its folder"):
        load(tmp_path / "bad.zip")


def test_a_zip_past_the_limit_is_refused_before_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(2000))
    with pytest.raises(UserError, match="Unpack it yourself"):
        load(tmp_path / "big.zip")


def test_parquet_splits_with_different_class_lists_are_matched_by_name(tmp_path):
    write_parquet(
        tmp_path / "data/train-00000-of-00001.parquet", {"img": [noise()] * 3, "y": [0, 1, 2]}, {"y": ["a", "b", "c"]}
    )
    write_parquet(tmp_path / "data/val-00000-of-00001.parquet", {"img": [noise()] * 2, "y": [0, 1]}, {"y": ["a", "c"]})
    assert [row["label"] for row in load(tmp_path).rows["eval"]] == [0, 2]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("image", "label", "others", "splits", "scored"),
    [
        ("img", "label", [], ["train", "test"], "test"),
        ("img", "fine_label", ["coarse_label"], ["train", "test"], "test"),
        ("image", "label", [], ["train", "valid"], "valid"),
        ("image", "label", [], ["train", "test", "validation"], "validation"),
    ],
)
def test_hub_data_sets_of_the_usual_shapes(tmp_path, monkeypatch, streaming, image, label, others, splits, scored):
    for split in splits:
        ids = [-1, -1] if split == "test" and scored != "test" else [1, 0]
        columns = {name: [0, 0] for name in others} | {image: [noise().convert("L"), noise()], label: ids}
        write_parquet(tmp_path / f"{split}.parquet", columns, {name: ["b", "a"] for name in (label, *others)})
    files, real = {split: str(tmp_path / f"{split}.parquet") for split in splits}, datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, config, **options: real("parquet", data_files=files, **options)
    )
    data = load("user/name", streaming=streaming)
    assert (data.class_names, data.eval_name) == (["b", "a"], scored)
    assert [(row["label"], tuple(row["image"].shape)) for row in data.rows["eval"]] == [
        (1, (3, 16, 16)),
        (0, (3, 16, 16)),
    ]


def test_a_saved_data_set(tmp_path):
    datasets.Dataset.from_dict({"image": [noise()] * 4, "label": ["x", "y", "x", "y"]}).save_to_disk(tmp_path)
    assert sorted(labels(load(tmp_path)).values()) == ["x", "x", "y", "y"]


@pytest.mark.parametrize(("files", "message"), [((), "Found no images"), (("a.png",), "Found no labels")])
def test_folders_that_cannot_be_trained_on(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write_images(tmp_path, *files))


def test_pretraining_holds_nothing_out_unasked_and_says_how_to_get_a_score(tmp_path, caplog):
    write_images(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/2.png")
    assert len(load_for_pretraining(DataOptions(data=str(tmp_path))).rows["train"]) == 4
    assert "--holdout_fraction" in caplog.text
    scored = load_for_pretraining(DataOptions(data=str(tmp_path), holdout_fraction=0.25))
    assert len(labels(scored, "train")) == 3
    assert len(labels(scored, "eval")) == 1


def test_a_missing_path(tmp_path):
    with pytest.raises(UserError, match="no file or folder"):
        load(tmp_path / "absent")


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zips_names_without_the_utf8_flag(tmp_path, encoding):
    name = "é".encode(encoding)
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for folder in ("Q" * len(name) + "name", "b"):
            archive.write(write_image(tmp_path / "a.png"), f"{folder}/1.png")
    packed = (tmp_path / "set.zip").read_bytes()
    (tmp_path / "set.zip").write_bytes(packed.replace(b"Q" * len(name) + b"name", name + b"name"))
    assert load(tmp_path / "set.zip").class_names == ["b", "éname"]
