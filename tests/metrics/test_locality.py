import datasets
import evaluate
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_locality import metric_path
from modeling_locality.core.errors import UserError
from modeling_locality.metrics import locality_accumulator
from modeling_locality.metrics.attention_distance import logits_of
from modeling_locality.metrics.layout import TokenLayout
from modeling_locality.metrics.locality_accumulator import LOWEST_HEAD_FIGURES, LocalityAccumulator, summarize
from tests.support.formulas import assert_metrics, naive_metrics


@pytest.fixture(scope="module")
def metric():
    return evaluate.load(metric_path("attention_locality"))


def measure(metric, maps, grid, prefix=0, patch=16, **options):
    return metric.compute(attentions=(maps,), grid=grid, num_prefix_tokens=prefix, patch_size=patch, **options)


@pytest.mark.parametrize(
    ("grid", "pixels"), [((2, 2), 13.657), ((14, 14), 116.492), ((2, 8), 44.538), ((8, 2), 44.538), ((4, 4), 32.128)]
)
@pytest.mark.parametrize("prefix", [0, 5])
def test_uniform_attention(metric, grid, pixels, prefix):
    tokens = prefix + grid[0] * grid[1]
    result = measure(metric, torch.full((1, 1, tokens, tokens), 1 / tokens), grid, prefix)
    assert result["mad_pixels"][0][0] == pytest.approx(pixels, abs=1e-3)
    assert result["entropy"][0][0] == pytest.approx(1)
    assert result["prefix_attention"][0][0] == pytest.approx(prefix / tokens)


def test_uniform_and_identity_on_8x8(metric):
    result = measure(metric, torch.stack([torch.full((64, 64), 1 / 64), torch.eye(64)])[None], (8, 8))
    assert result["mad"][0] == pytest.approx([0.4178, 0], abs=5e-5)
    assert result["entropy"][0] == pytest.approx([1, 0], abs=1e-6)
    assert result["self_attention"][0] == pytest.approx([1 / 64, 1])
    assert result["min_mad"] == pytest.approx(0, abs=1e-9)


def test_a_head_that_stares_at_cls_is_finite_and_looks_local_only_without_renormalising(metric):
    maps = torch.zeros(1, 1, 65, 65).index_fill(3, torch.tensor([0]), 1)
    assert measure(metric, maps, (8, 8), 1)["mad"][0][0] == pytest.approx(0.4178, abs=5e-5)
    assert measure(metric, maps, (8, 8), 1, renormalize=False)["mad"][0][0] == pytest.approx(0, abs=1e-9)


@given(
    grid=st.tuples(st.integers(1, 7), st.integers(2, 7)),
    prefix=st.integers(0, 3),
    sizes=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    renormalize=st.booleans(),
    chunk=st.sampled_from([1, 2**19]),
)
def test_any_batching_equals_the_naive_computation(metric, monkeypatch, grid, prefix, sizes, renormalize, chunk):
    monkeypatch.setattr(locality_accumulator, "SCORES_PER_CHUNK", chunk)
    tokens = prefix + grid[0] * grid[1]
    attentions = (3 * torch.randn(2, sum(sizes), 2, tokens, tokens)).softmax(-1)
    states = torch.randn(3, sum(sizes), tokens, 4) * torch.randn(3, sum(sizes), tokens, 1).exp()
    for maps, hidden in zip(attentions.split(sizes, 1), states.split(sizes, 1), strict=True):
        layout = {"grid": grid, "num_prefix_tokens": prefix, "patch_size": 4}
        metric.add_batch(attentions=tuple(maps), hidden_states=tuple(hidden), renormalize=renormalize, **layout)
    result = metric.compute()
    assert result["num_images"] == sum(sizes)
    assert_metrics(result, naive_metrics(attentions, states[1:], grid, prefix, 4, renormalize))


def test_outliers_skip_registers_the_embedding_and_for_the_headline_the_early_layers(metric):
    states = torch.ones(3, 1, 3 + 16, 4)
    states[:, :, 1:3] = 1000  # registers
    states[0, 0, 3:9] = states[1, 0, 3:7] = states[2, 0, 3] = 20
    inputs = {"attentions": (torch.full((1, 1, 19, 19), 1 / 19),) * 2, "hidden_states": tuple(states)}
    layout = {"grid": (4, 4), "num_prefix_tokens": 3, "patch_size": 4}
    result = metric.compute(**inputs, **layout)
    assert (result["outlier_fraction"], result["max_outlier_fraction"]) == ([0.25, 0.0625], 0.0625)
    assert result["prefix_norms"][1] == [2, 2000, 2000]
    assert metric.compute(**inputs, **layout, outlier_threshold=50)["outlier_fraction"] == [0, 0]


def test_a_wrong_layout_or_empty_attentions_are_refused(metric):
    with pytest.raises(UserError, match="17 tokens"):
        measure(metric, torch.ones(1, 1, 17, 17), (4, 4), 0)
    with pytest.raises(UserError, match="eager"):
        metric.add_batch(attentions=(), grid=(4, 4), num_prefix_tokens=1, patch_size=4)


def test_a_head_on_cls_and_a_head_on_itself_are_each_the_lowest_under_one_convention():
    attention = torch.zeros(1, 1, 2, 5, 5)  # one image, one window, two heads, CLS and 2x2 patches
    attention[0, 0, 0] = torch.tensor([0.96, 0.01, 0.01, 0.01, 0.01])
    attention[0, 0, 1] = 0.8 * torch.eye(5) + 0.05 * torch.tensor([0, 1, 1, 1, 1])
    accumulator, layout = LocalityAccumulator(), TokenLayout(grid=(2, 2), patch_size=(1, 1), num_prefix=1)
    accumulator.add_attention(0, lambda images, queries: logits_of(attention[images, :, :, queries]), 1, 2, layout)
    summary, all_distances = summarize(accumulator.per_image()), (2 + 2**0.5) / 2**0.5
    expected = [0.05 * all_distances, 0.85, 0, 0.01 * all_distances, 0.01, 0.96]
    assert [summary[name] for name in LOWEST_HEAD_FIGURES] == pytest.approx(expected, abs=1e-6)


class Matches(evaluate.Metric):
    """Another library's kind of metric, with an argument of its own."""

    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("int64"), "references": datasets.Value("int64")})
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references, weight=1):
        return {"matches": weight * sum(ours == theirs for ours, theirs in zip(predictions, references, strict=True))}


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("is_combined", [False, True])
def test_add_and_combine_equal_the_naive_computation(is_combined, one_by_one):
    attentions, states = torch.randn(2, 3, 2, 7, 7).softmax(-1), torch.randn(3, 3, 7, 5)
    metric = evaluate.load(metric_path("attention_locality"), renormalize=False)
    layout = {"grid": (2, 3), "num_prefix_tokens": 1, "patch_size": 4}
    if is_combined:
        metric = evaluate.combine([Matches(), metric])
    if one_by_one:
        for image in range(3):
            others = {"prediction": image, "reference": 1} if is_combined else {}
            metric.add(attentions=attentions[:, image], hidden_states=states[:, image], **layout, **others)
    else:
        others = {"predictions": [0, 1, 2], "references": [1, 1, 1]} if is_combined else {}
        metric.add_batch(attentions=attentions, hidden_states=states, **layout, **others)
    result = metric.compute(weight=5) if is_combined else metric.compute()
    assert result.get("matches") == (5 if is_combined else None)
    assert result["num_images"] == 3
    assert_metrics(result, naive_metrics(attentions, states[1:], (2, 3), 1, 4, False))


def test_a_misspelt_setting_is_refused(metric):
    with pytest.raises(ValueError, match="Did you mean 'renormalize'"):
        measure(metric, torch.eye(4)[None, None], 2, renormalise=False)
