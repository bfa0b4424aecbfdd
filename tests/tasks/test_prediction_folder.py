import csv
import shutil

import pytest
import torch
from pycocotools.coco import COCO

import modeling_locality as ml
from modeling_locality.core.output_folder import OutputFolder
from tests.support.files import noise
from tests.support.models import SEGMENTER, save, tiny


@pytest.fixture(params=["classifier", "segmenter"])
def model(request):
    return tiny(SEGMENTER) if request.param == "segmenter" else tiny()


def photos(*numbers):
    return [{"image": noise(number), "name": f"={number}.jpg"} for number in numbers]


def listed(folder, table="predictions.csv"):
    rows = csv.DictReader((folder / table).read_text().splitlines())
    return [int(row["file"].removeprefix("'=").removesuffix(".jpg")) for row in rows]


def assert_holds(folder, numbers):
    assert listed(folder) == numbers
    if (folder / "legend.csv").exists():
        assert sorted(path.name for path in folder.glob("masks/*")) == [f"={number}.png" for number in numbers]
        assert sorted(set(listed(folder, "regions.csv"))) == numbers


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_batch_is_added_and_no_photo_is_listed_twice(tmp_path, model):
    model = save(model, tmp_path / "model")
    ml.predict(model, photos(0, 1, 2, 3)).save(tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    ml.predict(shutil.copytree(model, tmp_path / "copy"), photos(4, 5, 6), batch_size=2).save(moved)
    assert_holds(moved, [0, 1, 2, 3, 4, 5, 6])
    before = {path: content for path, content in contents(moved).items() if not path.name.startswith(".")}
    ml.predict(model, photos(2, 5)).save(moved)
    assert before.items() <= contents(moved).items()


def test_batches_share_one_coco_file(tmp_path):
    model = tiny(SEGMENTER)
    ml.predict(model, photos(0, 1, 2)).save(tmp_path / "at-once", format="coco")
    ml.predict(model, photos(0, 1, 2)).save(tmp_path / "batches")
    for numbers in ((0, 1), (1, 2)):
        ml.predict(model, photos(*numbers)).save(tmp_path / "batches", format="coco")
    at_once, batches = (COCO(tmp_path / name / "annotations.json").dataset for name in ("at-once", "batches"))
    assert len(batches["images"]) == 3 and batches == at_once


def test_saving_twice_is_refused_and_loses_nothing(tmp_path, model):
    predictions = ml.predict(model, photos(0, 1))
    predictions.save(tmp_path)
    with pytest.raises(ml.UserError, match="Call `predict` again"):
        predictions.save(tmp_path, overwrite=True)
    assert_holds(tmp_path, [0, 1])


def test_another_model_or_setting_is_refused_or_replaces_everything(tmp_path, model):
    ml.predict(model, photos(0, 1)).save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ml.UserError, match="another `input_size`"):
        ml.predict(model, photos(2), input_size=8).save(tmp_path)
    with torch.no_grad():
        next(model.parameters()).add_(0.1)
    with pytest.raises(ml.UserError, match=r"another `model`.*--overwrite"):
        ml.predict(model, photos(2)).save(tmp_path)
    assert contents(tmp_path) == before
    ml.predict(tiny(), photos(2)).save(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["predictions.csv"] and listed(tmp_path) == [2]


def test_overwriting_never_parts_a_correction_from_its_photo(tmp_path):
    ml.predict(tiny(SEGMENTER), photos(0)).save(tmp_path, format="labelme")
    (tmp_path / "labelme/=0.json").write_text("corrected")
    before = contents(tmp_path)
    with pytest.raises(ml.UserError, match=r"=0\.json"):
        ml.predict(tiny(SEGMENTER), photos(1)).save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_another_photo_of_the_same_name_is_refused(tmp_path, model):
    ml.predict(model, photos(0)).save(tmp_path)
    with pytest.raises(ml.UserError, match=r"another photo named =0\.jpg"):
        ml.predict(model, [*photos(1), {"image": noise(9), "name": "=0.jpg"}]).save(tmp_path)
    assert_holds(tmp_path, [0, 1])


def test_an_emptied_folder_takes_another_model(tmp_path):
    ml.predict(tiny(), photos(0)).save(tmp_path).unlink()
    ml.predict(tiny(SEGMENTER), photos(1)).save(tmp_path)
    assert_holds(tmp_path, [1])


def test_ctrl_c_keeps_the_photos_so_far_and_the_tables_are_written_on_the_way(tmp_path, model):
    def camera():
        yield from photos(0, 1, 2)
        assert listed(tmp_path)[0] == 0
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ml.predict(model, camera(), batch_size=1).save(tmp_path)
    assert_holds(tmp_path, [0, 1, 2])
    ml.predict(model, photos(0, 1, 2, 3)).save(tmp_path)
    assert_holds(tmp_path, [0, 1, 2, 3])


def test_a_folder_that_is_being_written_is_refused(tmp_path, model):
    with OutputFolder(tmp_path).locked(), pytest.raises(ml.UserError, match="right now"):
        ml.predict(model, photos(0)).save(tmp_path)
    assert not (tmp_path / "predictions.csv").exists()
