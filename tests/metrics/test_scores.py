import evaluate
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, jaccard_score

from modeling_locality import metric_path
from modeling_locality.core.errors import UserError
from modeling_locality.metrics.iou import ConfusionMatrix
from modeling_locality.metrics.scorer import Accuracy


@pytest.fixture(scope="module")
def metric():
    return evaluate.load(metric_path("segmentation_iou"))


def test_class_zero_counts_and_an_absent_class_does_not(metric):
    result = metric.compute(predictions=[[[0, 0], [1, 1]]], references=[[[0, 1], [0, 1]]], num_labels=3)
    assert result["per_class_iou"] == [pytest.approx(1 / 3), pytest.approx(1 / 3), None]
    assert (result["mean_iou"], result["pixel_accuracy"]) == (pytest.approx(1 / 3), 0.5)


@given(seed=st.integers(0, 999), classes=st.integers(2, 9), count=st.integers(1, 4))
def test_the_score_is_scikit_learns(metric, seed, classes, count):
    rng, matrix, pairs = np.random.default_rng(seed), ConfusionMatrix(classes, 255), []
    for _ in range(count):
        prediction, truth = rng.integers(classes, size=(2, *rng.integers(2, 9, size=2)))
        truth[0] = 255
        matrix.add(torch.from_numpy(prediction), torch.from_numpy(truth))
        metric.add_batch(predictions=[prediction], references=[truth])
        pairs.append((truth[1:].ravel(), prediction[1:].ravel()))
    truth, prediction = map(np.concatenate, zip(*pairs, strict=True))
    for result in (matrix.compute(), metric.compute(num_labels=classes, ignore_index=255)):
        assert result["mean_iou"] == pytest.approx(jaccard_score(truth, prediction, average="macro"))
        assert result["pixel_accuracy"] == pytest.approx(accuracy_score(truth, prediction))
        assert result["num_pixels"] == len(truth)


def test_an_id_outside_the_classes_is_refused():
    with pytest.raises(UserError, match="holds 7"):
        ConfusionMatrix(3).add(torch.zeros(1, 1), torch.tensor([[7]]))


def test_top_1_and_top_5():
    accuracy = Accuracy()
    accuracy.add(torch.arange(8.0).expand(4, -1), torch.tensor([7, 3, 2, 7]))
    assert accuracy.compute() == {"accuracy": 0.5, "top5_accuracy": 0.75}


@pytest.mark.parametrize("how", ["add", "add_batch", "compute"])
def test_iou_works_in_combine_with_settings_of_its_own(how):
    load = lambda **settings: evaluate.load(metric_path("segmentation_iou"), num_labels=2, **settings)  # noqa: E731
    combined = evaluate.combine({"all": load(), "foreground": load(ignore_index=0)})
    prediction, truth = [[0, 0], [1, 1]], [[0, 1], [0, 1]]
    batch = {"predictions": [prediction], "references": [truth]}
    if how == "add":
        combined.add(prediction, truth)
    elif how == "add_batch":
        combined.add_batch(**batch)
    result = combined.compute(**batch if how == "compute" else {}, average="macro")  # the argument of another metric
    assert result["all_mean_iou"] == pytest.approx(1 / 3)
    assert result["foreground_mean_iou"] == 1 / 2


@pytest.mark.parametrize("setting", [{"ignore_idx": 0}, {"reduce_labels": True}, {"label_map": {1: 0}}])
def test_iou_refuses_a_setting_that_it_would_leave_unused(setting):
    metric = evaluate.load(metric_path("segmentation_iou"))
    with pytest.raises(ValueError, match=next(iter(setting))):
        metric.compute(predictions=[[[0]]], references=[[[0]]], num_labels=2, **setting)
