import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_locality import LocalityImageProcessor, LocalityViTForSemanticSegmentation
from modeling_locality.analysis.protocols import tiling
from modeling_locality.analysis.protocols.segmentation import SegmentationScorer
from modeling_locality.analysis.protocols.tiling import segment, segment_tiles, tile_starts
from tests.support.models import tiny


@given(size=st.tuples(st.integers(1, 50), st.integers(1, 50)), tile=st.tuples(st.integers(4, 16), st.integers(4, 16)))
def test_streamed_tiles_equal_a_whole_canvas(size, tile):
    image = torch.randn(5, *size, dtype=torch.float64)

    def logits_of(pixels):  # depends on the tile, as a transformer's do
        return pixels - pixels.mean((1, 2), keepdim=True) * 3

    rows, columns = min(tile[0], size[0]), min(tile[1], size[1])
    tent = torch.tensor([[min(y + 1, rows - y) * min(x + 1, columns - x) for x in range(columns)] for y in range(rows)])
    canvas = torch.zeros_like(image)
    total = torch.zeros_like(image)
    for top in tile_starts(size[0], rows):
        for left in tile_starts(size[1], columns):
            window = (slice(None), slice(top, top + rows), slice(left, left + columns))
            canvas[window] += logits_of(image[window]) * tent
            total[window] += tent
    mask, confidence, _ = segment_tiles(logits_of, image, tile, with_confidence=True)
    assert torch.equal(mask.long(), canvas.argmax(0))
    torch.testing.assert_close(confidence, (canvas / total).softmax(0).amax(0).float())
    assert segment_tiles(logits_of, image, tile).confidence is None


def test_tiles_cover_the_photo_and_overlap():
    assert tile_starts(1000, 400) == [0, 300, 600]
    assert tile_starts(401, 400) == [0, 1]


@pytest.mark.parametrize("size", [None, {"shortest_edge": 24}])
def test_a_large_photo_is_tiled_at_the_training_size(monkeypatch, size):
    monkeypatch.setattr(tiling, "MAX_WHOLE_PATCHES", 16)
    model, seen = tiny(LocalityViTForSemanticSegmentation), set()
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.add(kwargs["pixel_values"].shape[2:]), with_kwargs=True)
    processor = LocalityImageProcessor(do_resize=bool(size), size=size, tile_size=[16, 12])
    with torch.no_grad():
        mask, confidence, _ = segment(
            model, processor, torch.randint(256, (3, 41, 50), dtype=torch.uint8), with_confidence=True
        )
    assert mask.shape == confidence.shape == (41, 50) and seen == {(16, 12)}


def test_scores_count_the_original_masks_pixels_and_keep_only_a_few_small_pictures():
    model = tiny(LocalityViTForSemanticSegmentation)
    scorer = SegmentationScorer(LocalityImageProcessor(size=8), 3)
    mask = torch.ones(30, 40, dtype=torch.int16)
    mask[:5] = -100
    row = {"image": torch.randint(256, (3, 30, 40), dtype=torch.uint8), "mask": mask}

    def live_bytes(images):
        import gc

        with torch.no_grad():
            scorer.add(model, [row] * images)
        gc.collect()
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor)

    picture_bytes = 240 * 320 * (3 + 2 + 2)  # a photo and two masks
    assert live_bytes(0) + 21 * picture_bytes > live_bytes(200)
    assert scorer.compute()["num_pixels"] == 200 * 25 * 40
