import numpy as np
import pytest

from modeling_locality.metrics.intervals import difference_interval, hit_counts, score_interval, score_of


def segmentations(rng, count):
    """Two models' (class, intersection, union) rows. Images differ in difficulty, and the second gains 0.03 on each."""
    unions = rng.integers(100, 1000, (count, 3))
    quality = rng.uniform(0.3, 0.8, (count, 1))
    classes = np.broadcast_to(np.arange(3), unions.shape)
    hits = [rng.binomial(unions, quality + gain + rng.uniform(-0.05, 0.05, (count, 1))) for gain in (0, 0.03)]
    return [list(np.stack([classes, each, unions], -1)) for each in hits]


def test_the_score_is_a_mean_over_classes_of_summed_counts():
    assert score_of([np.array([[0, 1, 2], [2, 1, 10]]), np.array([[0, 5, 6]])]) == pytest.approx((6 / 8 + 1 / 10) / 2)


def test_an_accuracys_interval_is_the_binomial_one():
    margin = 1.96 * (0.75 * 0.25 / 400) ** 0.5
    assert score_interval(hit_counts([True] * 300 + [False] * 100)) == pytest.approx(
        [0.75 - margin, 0.75 + margin], abs=0.006
    )


def test_pairing_finds_a_gain_that_two_separate_intervals_would_hide():
    first, second = segmentations(np.random.default_rng(0), 50)
    assert score_interval(first)[1] > score_interval(second)[0]
    assert difference_interval(first, second)[0] > 0
    assert difference_interval(first, first) == [0, 0]
    assert difference_interval(first[:1], second[:1]) is None


@pytest.mark.slow
def test_the_interval_covers_a_known_difference_about_95_times_in_100():
    rng = np.random.default_rng(0)
    intervals = np.array([difference_interval(*segmentations(rng, 60)) for _ in range(200)])
    assert 0.91 <= np.mean((intervals[:, 0] <= 0.03) & (intervals[:, 1] >= 0.03)) <= 0.985
