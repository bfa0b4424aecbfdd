"""Tables with several labels for a photo, WebDataset shards, shuffled streams and nested class folders."""

import io
import json
import tarfile
from itertools import islice

import pytest

import modeling_locality as ml
from modeling_locality.core.errors import UserError
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions
from tests.support.files import encoded, noise, write_images, write_parquet


def load(path, **options):
    return load_labelled(DataOptions(data=str(path), **options))


def table(root, cells, header="label"):
    write_images(root, *(f"{index}.png" for index in range(len(cells))))
    lines = [f"{index}.png,{cell}" for index, cell in enumerate(cells)]
    (root / "metadata.csv").write_text("\n".join([f"file_name,{header}", *lines]))
    return root


@pytest.mark.parametrize(
    "cell", ["moss mould", "moss;mould", "moss | rust", '"moss, mould"', "moss/mould", "\"['moss', 'rust']\"", "0 5"]
)
def test_several_labels_in_a_cell_are_refused_by_name(tmp_path, cell):
    with pytest.raises(UserError, match=r"several labels in one cell.*Multi-label"):
        load(table(tmp_path, ["moss", "mould", cell] * 2))


def test_combinations_whose_parts_never_stand_alone_are_refused(tmp_path):
    cells = ["clear water", "clear road", "clear road water", "haze road", "haze water", "haze road water"]
    with pytest.raises(UserError, match="Multi-label"):
        load(table(tmp_path, cells * 2))
    assert load(tmp_path, class_names=cells).class_names == cells


@pytest.mark.parametrize(
    "names", [["dog", "hot dog", "sea lion"], ["apple rot", "apple scab", "pear rot", "pear scab"], ["a/b", "c"]]
)
def test_names_of_several_words_are_single_labels(tmp_path, names):
    data = load(table(tmp_path, names * 2))
    assert data.class_names == names
    assert ("is read as one class" in str(data.notices)) == ("hot dog" in names)


def test_the_other_forms_of_several_labels_are_refused_by_name(tmp_path):
    table(tmp_path / "columns", ["1,0", "0,1", "1,1", "0,0"], header="moss,mould")
    rows = table(tmp_path / "rows", ["moss", "mould"]) / "metadata.csv"
    rows.write_text(rows.read_text() + "\n0.png,mould")
    lines = [json.dumps({"file_name": f"{n}.png", "labels": ["moss", "mould"][: n + 1]}) for n in range(2)]
    (write_images(tmp_path / "lists", "0.png", "1.png") / "metadata.jsonl").write_text("\n".join(lines))
    write_parquet(tmp_path / "parquet/train.parquet", {"image": [noise(0), noise(1)], "labels": [[0, 1], [1]]})
    for folder in ("columns", "rows", "lists", "parquet"):
        with pytest.raises(UserError, match="Multi-label"):
            load(tmp_path / folder)
    assert load(tmp_path / "columns", label_column="moss").class_names == ["0", "1"]


def shards(root, per_class):
    """WebDataset shards that are sorted by class: three to train on, and one to score."""
    root.mkdir(exist_ok=True)
    contents = {f"train-{label:04}": [label] * per_class for label in range(3)} | {"val-0000": [0, 1, 2]}
    for name, labels in contents.items():
        image = encoded(noise(len(name), (4, 4)))["bytes"]
        with tarfile.open(root / f"{name}.tar", "w") as archive:
            for index, label in enumerate(labels):
                for suffix, content in (("png", image), ("cls", str(label).encode())):
                    member = tarfile.TarInfo(f"{name}-{index}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return root


@pytest.mark.parametrize("streaming", [False, True])
def test_webdataset_shards(tmp_path, streaming):
    data = load(shards(tmp_path / "set [1]", 2), streaming=streaming, class_names=["a", "b", "c"])
    assert [row["label"] for row in data.rows["train"]] == [0, 0, 1, 1, 2, 2]
    assert [(row["label"], row["image"].shape) for row in data.rows["eval"]] == [(n, (3, 4, 4)) for n in range(3)]


def test_a_damaged_shard_is_named(tmp_path):
    (tmp_path / "train-0000.tar").write_bytes(b"not an archive")
    with pytest.raises(UserError, match="Cannot read the WebDataset shards"):
        load(tmp_path)


def test_a_stream_is_shuffled_and_sampled_across_its_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_locality.data.rows._SHUFFLE_BUFFER", 6)
    options = {"streaming": True, "class_names": ["a", "b", "c"]}
    stream = load(shards(tmp_path, 40), **options).rows["train"]
    assert {row["label"] for row in islice(stream.part(0, 1, seed=0), 12)} == {0, 1, 2}
    labels = [row["label"] for rank in range(2) for row in stream.part(rank, 2, seed=0)]
    assert sorted(labels) == [0] * 40 + [1] * 40 + [2] * 40
    sample = load(tmp_path, max_train_samples=6, **options).rows["train"]
    assert sorted(row["label"] for row in sample) == [0, 0, 1, 1, 2, 2]


def test_class_folders_two_deep_get_a_notice(tmp_path):
    write_images(tmp_path, "apple/rot/1.png", "apple/scab/2.png", "pear/rot/3.png")
    found = ml.check(tmp_path)
    assert list(found["classes"]) == ["apple", "pear"]
    assert "such as apple/rot, apple/scab, pear/rot, are no classes" in " ".join(found["notices"])
