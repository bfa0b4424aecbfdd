import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from transformers import SegformerImageProcessor, pipeline
from transformers.modeling_outputs import SemanticSegmenterOutput

from modeling_locality import LocalityImageProcessor
from modeling_locality.models import image_processing_locality
from modeling_locality.transforms.processors import from_timm_config
from tests.support.models import save, tiny


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "color"),
    [
        (Image.new("L", (4, 4), 90), (90, 90, 90)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 819, np.uint16)), (51, 51, 51)),
        (Image.new("I", (4, 4), 100 * 257), (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), (51, 51, 51)),
        (Image.new("1", (4, 4), 1), (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        (Image.new("RGBA", (4, 4), (200, 0, 0, 0)), (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (200, 0, 0, 255)), (200, 0, 0)),
        (Image.new("LA", (4, 4), (7, 255)), (7, 7, 7)),
        (palette_image(), (10, 20, 30)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_images_load_as_they_look(image, color):
    processor = LocalityImageProcessor(do_resize=False, do_rescale=False, do_normalize=False)
    assert tuple(processor(image, return_tensors="pt").pixel_values[0, :, 0, 0].tolist()) == color


def test_resizing_a_few_classes_at_a_time_changes_nothing(monkeypatch):
    monkeypatch.setattr(image_processing_locality, "SCORES_AT_ONCE", 2 * 13 * 17)
    logits = torch.randn(7, 4, 5)
    expected = torch.nn.functional.interpolate(logits[None], (13, 17), mode="bilinear")[0].argmax(0)
    assert torch.equal(image_processing_locality.resized_argmax(logits, (13, 17)), expected)


@pytest.mark.parametrize("sizes", [None, [(9, 7), (4, 12)]])
def test_the_post_processor_returns_scores_as_segformers_does(sizes):
    outputs = SemanticSegmenterOutput(logits=torch.randn(2, 3, 4, 5))
    ours, theirs = (
        processor.post_process_semantic_segmentation(outputs, sizes, return_segmentation_scores=True)
        for processor in (LocalityImageProcessor(), SegformerImageProcessor())
    )
    assert type(ours[0]) is type(theirs[0])
    torch.testing.assert_close([dict(each) for each in ours], [dict(each) for each in theirs])


def test_a_pipeline_refuses_to_clip_a_sensor_image_and_takes_one_that_was_read(tmp_path):
    processor = LocalityImageProcessor(size=16, intensity={"window": [1000, 3000], "bands": None})
    classify = pipeline("image-classification", model=str(save(tiny(), tmp_path, processor)))
    path = tmp_path / "deep.png"
    Image.fromarray(np.full((16, 16), 1400, np.uint16)).save(path)
    with pytest.raises(ValueError, match="read_for_pipeline"):
        classify(str(path))
    by_hand = LocalityImageProcessor(size=16)(Image.new("L", (16, 16), 51), return_tensors="pt")
    expected = classify.model(**by_hand).logits.softmax(1).max().item()
    assert classify(classify.image_processor.read_for_pipeline(path))[0]["score"] == pytest.approx(expected, abs=1e-6)
    for form in (path, Image.open(path), Image.new("RGB", (16, 16), (51, 51, 51)), np.atleast_3d(Image.open(path))):
        assert torch.equal(processor(form, return_tensors="pt").pixel_values, by_hand.pixel_values)


@pytest.mark.parametrize("reduce", [False, True])
def test_segmentation_maps_become_segformers_labels(reduce, tmp_path):
    photos = [Image.new("RGB", (13, 9), "red"), Image.new("RGB", (7, 20), "blue")]
    values = np.array([0, 1, 150, 255], np.uint8)
    masks = [Image.fromarray(np.random.default_rng(0).choice(values, photo.size[::-1])) for photo in photos]
    settings = {"size": {"height": 8, "width": 12}, "do_reduce_labels": reduce}
    LocalityImageProcessor(**settings).save_pretrained(tmp_path)
    ours = LocalityImageProcessor.from_pretrained(tmp_path)(photos, segmentation_maps=masks, return_tensors="pt")
    theirs = SegformerImageProcessor(**settings)(photos, masks, return_tensors="pt")
    assert torch.equal(ours.labels, theirs.labels)
    assert ours.labels.unique().tolist() == ([0, 149, 255] if reduce else [0, 1, 150, 255])
    assert ours.pixel_values.shape == (2, 3, 8, 12)


def test_a_mask_is_cropped_with_its_photo_and_padded_as_unlabelled():
    processor = LocalityImageProcessor(do_resize=False, do_center_crop=True, crop_size=4)
    labels = processor(Image.new("RGB", (6, 2)), np.array([[0, 1, 2, 3, 300, 5]] * 2), return_tensors="pt").labels
    assert labels.tolist() == [[[255] * 4, [1, 2, 3, 300], [1, 2, 3, 300], [255] * 4]]
    with pytest.raises(ValueError, match="2 segmentation maps for 1 images"):
        processor(Image.new("RGB", (6, 2)), [np.zeros((2, 6), int)] * 2)


@pytest.mark.parametrize("shape", [(6, 2), (4, 12), (2, 7)])
def test_a_mask_of_another_size_than_its_photo_is_refused(shape):
    with pytest.raises(ValueError, match=r"its image's \(height, width\), \(2, 6\)"):
        LocalityImageProcessor()(Image.new("RGB", (6, 2)), np.zeros(shape, int))


def test_a_crops_mask_is_never_stretched_over_the_photo():
    processor = LocalityImageProcessor(size={"shortest_edge": 4}, do_center_crop=True, crop_size=4)
    outputs = SemanticSegmenterOutput(logits=torch.randn(1, 3, 4, 4))
    with pytest.raises(ValueError, match="do_center_crop=False"):
        processor.post_process_semantic_segmentation(outputs, [(4, 12)])


@pytest.mark.parametrize("width", [24, 25, 26, 27, 29])
def test_a_timm_models_crop_is_timms(width):
    cfg = {"input_size": (3, 8, 8), "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0] * 3, "std": [1] * 3}
    photo = Image.fromarray(np.random.default_rng(0).integers(255, size=(10, width, 3), dtype=np.uint8))
    processor = LocalityImageProcessor.from_dict(from_timm_config(cfg).to_dict())
    torch.testing.assert_close(processor(photo, return_tensors="pt").pixel_values[0], create_transform(**cfg)(photo))


def test_a_mask_is_padded_with_its_photo():
    processor = LocalityImageProcessor(do_resize=False, do_pad=True, pad_size={"height": 2, "width": 3})
    batch = processor(Image.new("RGB", (2, 1)), np.array([[0, 1]]), return_tensors="pt")
    assert batch.labels.tolist() == [[[0, 1, 255], [255] * 3]]
