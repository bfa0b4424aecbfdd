import html
import re

import numpy as np
import pytest
from PIL import Image

import modeling_locality as ml
from modeling_locality.metrics.image_log import ImageLog, Thumbnail
from modeling_locality.metrics.intervals import score_interval
from modeling_locality.metrics.review import Curves, Review
from modeling_locality.reports.review_page import advice, plot_curves, summary_text, write_reviews
from modeling_locality.tasks.segmentation.predictions import MaskPrediction
from tests.support.files import class_folders, mask_folders, write_image, write_recipe


def review(scores=(0.9, 0.9), curves=([], [], []), rare_iou=0.8):
    log = ImageLog()
    for index, score in enumerate(scores):
        log.add(f"{index}.jpg", score, np.array([[0, 1, 1]]), lambda: Thumbnail("", np.zeros((4, 4, 3), np.uint8)))
    log.confusion.update({(0, 0): 900, (1, 1): 90, (2, 2): 4, (2, 1): 5, (2, 0): 1})
    return Review(
        results={"mean_iou": 0.7, "samples": len(scores), "mean_iou_interval": [0.6, 0.8]},
        score="mean_iou",
        class_names=["wall", "window", "door"],
        class_title="IoU",
        class_scores=[0.95, 0.9, rare_iou],
        unit="pixels",
        suspect_below=0.6,
        log=log,
        curves=Curves(*(dict(enumerate(values)) for values in curves)),
    )


def test_the_opening_names_the_worst_class_and_what_it_is_taken_for():
    assert summary_text(review(rare_iou=0.4)) == (
        "Mean IoU is 70.0% on 2 images (95% interval 60.0% to 80.0%). The worst class is “door”, at 40.0% IoU. It is "
        "most often mistaken for “window” (50% of its pixels)."
    )


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "The figures show no sign"),
        ({"curves": ([2, 1], [1, 1, 1], [0.5, 0.6, 0.7])}, "Still improving: Mean IoU rose from 60.0% to 70.0%"),
        ({"curves": ([2, 1], [1, 1, 1], [0.5, 0.7, 0.6])}, "Overfitting: Mean IoU peaked at 70.0%"),
        ({"curves": ([2, 1], [1, 0.5, 0.8], [0.5, 0.7, 0.7])}, "Overfitting: the evaluation loss rose"),
        ({"rare_iou": 0.1}, "Too rare to learn well: “door” (1.00% of the pixels"),
        ({"scores": (0.9, 0.1, 0.9)}, "Labels that may be wrong: 1.jpg."),
    ],
)
def test_advice_follows_from_the_figures(options, start):
    [point] = advice(review(**options))
    assert point.startswith(start)


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.parametrize("samples", [2, 3])
def test_curves_say_how_many_images_they_are_from(tmp_path, samples):
    scored = review(scores=(0.9, 0.9, 0.9))
    history = [{"step": step, "eval_loss": 1.0, "eval_mean_iou": 0.5, "eval_samples": samples} for step in (1, 2)]
    scored.curves = Curves.of(history, "mean_iou")
    assert plot_curves(scored).axes[1].get_legend_handles_labels()[1] == [f"evaluation on {samples} images"]
    page = write_reviews(tmp_path, [("model", scored)]).read_text()
    assert (f"during training scored {samples} images and the final one scored 3" in page) == (samples < 3)


def test_the_interval_covers_the_true_score_about_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        low, high = score_interval([np.array([[0, rng.binomial(20, rng.beta(6, 2)), 20]]) for _ in range(50)])
        covered += low < 0.75 < high
    assert 52 <= covered < 60


def test_a_run_and_evaluate_write_the_same_page_and_point_at_a_wrong_mask(cli, tmp_path):
    data = mask_folders(tmp_path / "data", val=9)
    write_image(data / "masks/val/4.png", (np.array(Image.open(data / "masks/val/4.png")) + 1) % 3)
    flags = ("--task", "segmentation", "--max_steps", 40, "--eval_steps", 20, "--class_names", "<b>dark,bright,red")
    cli(
        "train",
        write_recipe(tmp_path),
        "--data",
        data,
        *flags,
        "--locality_images",
        2,
        "--output_dir",
        tmp_path / "run",
    )
    results = ml.evaluate(tmp_path / "run", data, output_dir=tmp_path / "scored")
    low, high = results["mean_iou_interval"]
    assert low < results["mean_iou"] < high
    for page in ((tmp_path / name / "report.html").read_text() for name in ("run/report", "scored")):
        assert re.findall("<h2>(.*)</h2>", page) == [
            *("Scores", "Training", "IoU by class", "Confusion matrix"),
            *("The worst images", "Typical images", "What to do next"),
        ]
        assert f"Mean IoU is {results['mean_iou']:.1%} on 9 images (95% interval {low:.1%}" in html.unescape(page)
        assert re.search(r"Labels that may be wrong: \S*4\.jpg\.", page)
        assert "<b>" not in page


def test_a_classifiers_page_has_its_accuracy_by_class(tmp_path):
    data = class_folders(tmp_path / "data")
    (data / "test/red/0.png").rename(data / "test/blue/0.png")
    run = ml.train(write_recipe(tmp_path), data=data, num_train_epochs=6, cutmix_alpha=0, output_dir=tmp_path / "run")
    page = html.unescape(run.report.read_text())
    assert "The worst class is “blue”, at 87.5% Accuracy. It is most often mistaken for “red”" in page
    assert "blue/0.png: labelled “blue”" in page


def test_an_overlay_has_a_legend_and_keeps_the_photos_size():
    prediction = MaskPrediction("a", np.zeros((90, 120), np.uint8), ["sky"], np.zeros((90, 120, 3), np.uint8))
    plain, labelled = (np.array(prediction.overlay(legend)) for legend in (False, True))
    assert np.array_equal(plain[:60], labelled[:60])
    assert len(np.unique(labelled[60:])) > 20
