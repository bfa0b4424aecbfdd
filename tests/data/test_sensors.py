"""Images of more than 8 bits or three bands, and formats that need care."""

import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps
from transformers import pipeline

import modeling_locality as ml
from modeling_locality.core.errors import UserError
from modeling_locality.data.loading import load_photos
from modeling_locality.data.options import DataOptions
from modeling_locality.transforms.image_files import turn
from tests.support.files import noise, read_json, write_image, write_recipe

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def write(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    else:
        layout = {"photometric": "minisblack", "planarconfig": "contig"} if values.ndim == 3 else {}
        tifffile.imwrite(path, values, **layout | options)
    return path


def photos(path, **options):
    return [row["image"].numpy() for row in load_photos(DataOptions(data=str(path), **options)).rows["eval"]]


@pytest.mark.parametrize("check_data", [True, False])
@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high", "bands"),
    [
        ("tif", np.float32, 0, 1.02, 1),
        ("tif", np.int16, -1000, 2000, 1),
        ("png", np.uint16, 0, 60000, 1),
        ("png", np.uint16, 0, 4095, 3),
        ("tif", np.uint16, 0, 4095, 3),
        ("tif", np.float64, 0, 0.4, 4),
    ],
)
def test_one_window_serves_the_whole_set(tmp_path, caplog, suffix, dtype, low, high, bands, check_data):
    for name, share in (("bright", 1), ("dark", 0.05)):
        values = (low + (high - low) * share * RAMP).astype(dtype)
        write(tmp_path / f"{name}.{suffix}", values if bands == 1 else np.dstack([values] * bands))
    bright, dark = photos(tmp_path, check_data=check_data)
    assert np.abs(bright - 255 * RAMP).max() < 2
    assert np.abs(dark - 12.75 * RAMP).max() < 2
    assert "by the whole set's values" in caplog.text


@pytest.mark.parametrize(
    ("fill", "tags"), [(np.nan, []), (-9999, []), (-3e38, []), (0, []), (990, [(42113, "s", 0, "990")])]
)
def test_no_data_stays_out_of_the_window(tmp_path, fill, tags):
    values = np.vstack([1000 + 100 * RAMP, np.full((4, 16), fill)]).astype(np.float32)
    (shown,) = photos(write(tmp_path / "a.tif", values, extratags=tags))
    assert np.abs(shown[0, :16] - 255 * RAMP).max() < 2
    assert not shown[:, 16:].any()


def test_a_fourth_band_is_not_alpha_and_alpha_is(tmp_path, caplog):
    rgb = np.array(noise())
    (shown,) = photos(write(tmp_path / "infrared.png", np.dstack([rgb, rgb[..., 0].T])))
    assert np.array_equal(shown.transpose(1, 2, 0), rgb)
    assert "--bands" in caplog.text
    assert (photos(write(tmp_path / "clear.png", np.dstack([rgb, 0 * rgb[..., 0]])))[0] == 255).all()


def test_bands_are_chosen_from_1(tmp_path):
    values = np.arange(6, dtype=np.uint8).reshape(6, 1, 1).repeat(4, 1).repeat(5, 2)
    path = write(tmp_path / "a.tif", values, planarconfig="separate", compression="lzw")
    assert [photos(path, bands=bands)[0][:, 0, 0].tolist() for bands in ([6, 3, 2], [2])] == [[5, 2, 1], [1, 1, 1]]
    for bands, message in ((None, "6 bands.*--bands"), ([7], "no band 7"), ([0, 1, 2], "counted from 1")):
        with pytest.raises(UserError, match=message):
            photos(path, bands=bands)


@pytest.mark.parametrize("bands", [None, [5, 2, 1]])
def test_the_window_is_saved_and_used_by_predict_and_pipelines(tmp_path, bands):
    rng = np.random.default_rng(0)
    for index in range(6):
        values = rng.integers(-1000, 400 * index, (16, 16, 5) if bands else (16, 16)).astype(np.int16)
        path = write(tmp_path / f"data/{index % 2}/{index}.tif", values)
    keys = {"data": tmp_path / "data", "output_dir": tmp_path / "run", "bands": bands}
    folder = ml.train(write_recipe(tmp_path), **keys).folder
    low, high = read_json(folder / "preprocessor_config.json")["intensity"]["window"]
    assert -1000 <= low < -980
    assert 1900 < high <= 2000
    path = write(path, values // 4)  # alone, it would be stretched
    chosen = (values // 4)[..., [4, 1, 0]] if bands else values // 4
    by_hand = ((chosen - low) / (high - low) * 255).round().clip(0, 255).astype(np.uint8)
    plain = ml.LocalityImageProcessor.from_pretrained(folder, intensity=None)
    (expected,) = next(ml.predict(folder, plain(Image.fromarray(by_hand), return_tensors="pt").pixel_values)).scores
    forms = [str(path)] if bands else [str(path), Image.open(path)]
    for form in [*forms, values // 4]:
        assert next(ml.predict(folder, form)).scores[0] == pytest.approx(expected, abs=1e-4)
    pipe = pipeline("image-classification", model=str(folder))
    if bands:
        with pytest.raises(ValueError, match="read_image"):
            pipe.image_processor.read_for_pipeline(path)
    for form in [ml.read_image(path)] if bands else forms:
        assert pipe(pipe.image_processor.read_for_pipeline(form))[0]["score"] == pytest.approx(expected, abs=1e-4)


def test_a_multi_page_tiff_is_refused_by_name(tmp_path):
    noise().save(tmp_path / "stack.tif", save_all=True, append_images=[noise(1)])
    with pytest.raises(UserError, match=r"stack.tif.*multi-page TIFF, with 2 pages"):
        photos(tmp_path)


def test_no_photo_is_dropped_silently(tmp_path, monkeypatch, caplog):
    pillow_heif.from_pillow(noise()).save(tmp_path / "a.heic")
    write_image(tmp_path / "b.jp2")
    (tmp_path / "c.dcm").touch()
    assert len(photos(tmp_path)) == 2
    assert "c.dcm" in caplog.text
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        photos(tmp_path)


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_counts_as_upright(tmp_path, exif, suffix):
    assert photos(write_image(tmp_path / f"a.{suffix}", noise(size=(8, 12)), exif=exif))[0].shape == (3, 8, 12)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turning_is_pillows(orientation):
    image = noise(size=(3, 5))
    image.getexif()[0x0112] = orientation
    for pixels in (image, np.array(image)):
        assert np.array_equal(turn(pixels, orientation), ImageOps.exif_transpose(image))
