"""Every function reads the same images from every form that they can be given in."""

import csv
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import modeling_locality as ml
from modeling_locality.transforms.processors import cropping_processor
from tests.support.files import noise, write_image, write_images
from tests.support.models import save, tiny


@pytest.fixture
def model(tmp_path):
    return save(tiny(), tmp_path / "model")


def test_an_array_a_pil_image_and_a_path_are_the_same_upright_image(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_image(tmp_path / "turned.png", noise(size=(32, 20)), exif=exif)
    forms = [path, Image.open(path), np.rot90(np.array(noise(size=(32, 20))), -1)]
    summaries = [ml.analyze(model, form).summary for form in forms]
    scores = [[each.scores for each in ml.predict(model, form)] for form in forms]
    assert summaries[0]["num_images"] == len(scores[0]) == 1
    assert summaries[1:] == summaries[:-1]
    assert scores[1:] == scores[:-1]


def test_a_generator_serves_the_probes_and_every_model(model):
    photos = [noise(seed) for seed in range(4)]
    options = {"probes": True, "outlier_ratio": 1.01}
    listed = ml.analyze(model, photos, **options)
    assert listed.probes["num_outliers"] > 0
    for result in ml.analyze([model, model], (photo for photo in photos), **options):
        assert (result.summary, result.probes) == (listed.summary, listed.probes)


def test_overlapping_inputs_are_each_read_once(model, tmp_path, cli):
    photos = write_images(tmp_path / "photos", "a.png", "more/b.png")
    places = [photos, photos / "more", photos / "a.png"]
    assert ml.analyze(model, [photos / "a.png", photos / "more/b.png"]).summary["num_images"] == 2
    cli("predict", model, *places, "--output_dir", tmp_path)
    assert len(list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))) == 2


@pytest.mark.parametrize("size", [(8, 40_000), (40_000, 8)])
def test_a_panorama_is_cut_before_it_is_enlarged(size):
    processor, photo = cropping_processor(16), np.array(noise(size=size))
    middle = photo[:, 19_980:20_020] if size[0] == 8 else photo[19_980:20_020]
    expected = processor(Image.fromarray(middle), return_tensors="pt").pixel_values
    processor.resize = Mock(wraps=processor.resize)
    torch.testing.assert_close(processor(Image.fromarray(photo), return_tensors="pt").pixel_values, expected)
    assert max(processor.resize.call_args.kwargs["image"].shape) <= 32 * 8
