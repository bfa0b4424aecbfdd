from collections import Counter
from itertools import chain
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from modeling_locality import CutMixCollator, LocalityImageProcessor
from modeling_locality.core.errors import UserError
from modeling_locality.transforms.cutmix import cutmix_box
from modeling_locality.transforms.policies import Policy, apply_operations, draw_operations
from modeling_locality.transforms.randomness import RowRandom
from tests.support.files import noise

RAW = LocalityImageProcessor(do_resize=False, do_rescale=False, do_normalize=False)
STILL = {"image_processor": RAW, "crop_padding": 0, "flip_prob": 0, "cutmix_alpha": 0}


def rows(count, seed=0, size=(16, 16)):
    return [{"image": noise(index, size), "label": index, "sample_seed": seed * 100 + index} for index in range(count)]


def test_a_box_on_the_corner_is_clipped_before_the_weights_are_taken():
    assert cutmix_box((32, 32), 0.25, (0, 0)) == (slice(0, 8), slice(0, 8), 1 - 0.9375)


@given(
    size=st.sampled_from([(32, 32), (32, 96), (7, 5)]), count=st.sampled_from([1, 2, 3, 7]), seed=st.integers(0, 2**63)
)
def test_label_weights_are_the_pixel_shares(size, count, seed):
    batch = [{"image": Image.new("L", size[::-1], i), "label": i, "sample_seed": seed + i} for i in range(count)]
    mixed = CutMixCollator(7, image_processor=RAW)(batch)
    shares = torch.stack([(mixed["pixel_values"] == label).float().mean((1, 2, 3)) for label in range(7)], dim=1)
    torch.testing.assert_close(mixed["labels"], shares)


def test_mixup_weights_are_the_blend():
    batch = [{"image": Image.new("L", (8, 8), 100 * label), "label": label} for label in (0, 1)]
    mixed = CutMixCollator(2, **STILL, mixup_alpha=0.8)(batch)
    assert 0 < mixed["labels"][0, 1] < 1
    torch.testing.assert_close(mixed["pixel_values"][:, 0, 0, 0] / 100, mixed["labels"][:, 1])


@given(
    count=st.sampled_from([1, 3, 7]),
    policy=st.sampled_from([None, *get_args(Policy)]),
    scale=st.sampled_from([None, (0.2, 1.0)]),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    seed=st.integers(0, 1000),
)
def test_any_options_give_targets_that_sum_to_one_and_follow_the_seeds(count, policy, scale, size, seed):
    options = {"auto_augment": policy, "crop_scale": scale, "mixup_alpha": 0.5, "erase_prob": 0.5}
    collator = CutMixCollator(7, crop_size=(12, 20), label_smoothing_factor=0.1, **options)
    state = torch.get_rng_state()
    first = collator(rows(count, seed, size))
    assert torch.equal(torch.get_rng_state(), state)
    assert first["pixel_values"].shape == (count, 3, 12, 20) and first["pixel_values"].isfinite().all()
    torch.testing.assert_close(first["labels"].sum(1), torch.ones(count))
    torch.manual_seed(seed + 1)
    torch.testing.assert_close(collator(rows(count, seed, size)), first, atol=0, rtol=0)


def test_an_unmixed_row_does_not_depend_on_its_neighbours_but_on_its_seed():
    collator = CutMixCollator(8, auto_augment="cifar10", cutmix_alpha=0, erase_prob=0.5)
    together = collator(rows(8))["pixel_values"]
    assert torch.equal(collator(rows(8)[5:6])["pixel_values"][0], together[5])
    assert not torch.equal(collator(rows(8, seed=1))["pixel_values"], together)


def test_without_seeds_torchs_generator_decides():
    def draw(seed):
        torch.manual_seed(seed)
        return CutMixCollator(4)([{"image": noise(index), "label": index} for index in range(4)])["pixel_values"]

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


def test_smoothing_happens_once():
    labels = CutMixCollator(10, cutmix_alpha=0, label_smoothing_factor=0.1)(rows(1))["labels"]
    assert labels[0].tolist() == pytest.approx([0.91] + [0.01] * 9)


def test_crops_shift_up_to_the_padding_and_half_are_flipped():
    ramp = Image.fromarray(np.tile(np.arange(16, dtype=np.uint8), (16, 1)))
    batch = [{"image": ramp, "label": 0, "sample_seed": seed} for seed in range(400)]
    line = CutMixCollator(2, **STILL | {"crop_padding": 2, "flip_prob": 0.5})(batch)["pixel_values"][:, 0, 0]
    flipped = line[:, 8] < line[:, 7]
    assert 160 < flipped.sum() < 240
    assert set(line[~flipped, 8].tolist()) == {6, 7, 8, 9, 10}


def test_erasing_replaces_one_box():
    changed = (
        CutMixCollator(8, **STILL, erase_prob=1)(rows(8))["pixel_values"]
        != CutMixCollator(8, **STILL)(rows(8))["pixel_values"]
    )
    for mask in changed[:, 0]:
        assert 0 < mask.sum() == mask.any(0).sum() * mask.any(1).sum() < 128


@pytest.mark.parametrize("policy", get_args(Policy))
def test_grouped_operations_equal_one_image_at_a_time(policy):
    images = torch.randint(256, (64, 3, 12, 12), dtype=torch.uint8)
    stages = draw_operations(policy, RowRandom(rows(64)), (12, 12))
    transform, expected = v2.AutoAugment(), []
    for image, operations in zip(images, zip(*stages, strict=True), strict=True):
        for operation in filter(None, operations):
            image = transform._apply_image_or_video_transform(
                image, *operation, transform.interpolation, transform._fill
            )
        expected.append(image.clone())
    apply_operations(images, stages)
    assert torch.equal(images, torch.stack(expected))


@pytest.mark.parametrize(
    ("policy", "transform"), [("cifar10", v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)), ("rand", v2.RandAugment())]
)
def test_operations_are_drawn_with_torchvisions_odds(policy, transform, monkeypatch):
    theirs = Counter()
    record = lambda image, name, magnitude, **_: theirs.update([(name, magnitude)]) or image  # noqa: E731
    monkeypatch.setattr(transform, "_apply_image_or_video_transform", record)
    for _ in range(3000):
        transform(torch.zeros(3, 32, 32, dtype=torch.uint8))
    ours = Counter(filter(None, chain(*draw_operations(policy, RowRandom([{}] * 3000), (32, 32)))))
    assert all(abs(ours[key] - theirs[key]) < 5 * (ours[key] + theirs[key] + 4) ** 0.5 for key in ours | theirs)


def test_prepared_rows_are_only_stacked():
    pixels = torch.randn(3, 3, 4, 4)
    batch = CutMixCollator(5, label_smoothing_factor=0.1)([{"pixel_values": row, "label": 4} for row in pixels])
    assert torch.equal(batch["pixel_values"], pixels) and batch["labels"].tolist() == [4, 4, 4]


def test_mean_and_std_come_from_the_processor():
    processor = LocalityImageProcessor(size=16, image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 0.6, 0.7])
    batch = CutMixCollator(2, **STILL | {"image_processor": processor})(rows(2))
    torch.testing.assert_close(batch["pixel_values"], processor([noise(0), noise(1)], return_tensors="pt").pixel_values)


@pytest.mark.parametrize(
    "option",
    [{"auto_augment": "auto"}, {"cutmix_alpha": -1}, {"flip_prob": 2}, {"crop_scale": (1, 0.5)}, {"crop_size": 0}],
)
def test_bad_options_are_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        CutMixCollator(2, **option)


@pytest.mark.parametrize(
    ("row", "message"), [({"image": noise(), "label": -1}, "label -1"), ({"label": 0}, "remove_unused_columns")]
)
def test_bad_rows_are_explained(row, message):
    with pytest.raises(UserError, match=message):
        CutMixCollator(2)([row])
