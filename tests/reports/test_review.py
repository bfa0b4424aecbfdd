import html
import re

import numpy as np
import pytest
import torch
from PIL import Image

import modeling_locality as ml
from modeling_locality.analysis.protocols.segmentation import SegmentationScorer
from modeling_locality.metrics.image_log import ImageLog, Thumbnail
from modeling_locality.metrics.intervals import score_interval
from modeling_locality.metrics.review import Curves, Review
from modeling_locality.reports.review_page import advice, plot_curves, summary_text, write_reviews
from modeling_locality.tasks.segmentation.predictions import MaskPrediction
from tests.support.files import class_folders, mask_folders, write_image, write_recipe
from tests.support.models import save, tiny, tiny_processor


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
        ({"curves": ([2, 1], [1, 1], [0.7, 0.7])}, "The figures show no sign of too short a run"),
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


def test_advice_reassures_only_about_what_it_could_check():
    found, length, labels = advice(review(scores=(0.3, 0.3)))
    assert found == "The figures show no sign of too rare a class."
    assert length.startswith("Not checked: whether the run was long enough")
    assert labels.startswith("Not checked: whether labels are wrong")


@pytest.mark.usefixtures("blank_plots")
def test_every_page_of_a_short_run_says_how_it_was_trained(tmp_path):
    data, base = class_folders(tmp_path / "data"), save(tiny(), tmp_path / "models/base")
    recipe = write_recipe(tmp_path)
    run = ml.train(recipe, data=data, model=base, max_steps=1, locality_images=2, output_dir=tmp_path / "run")
    ml.evaluate(run.folder, data, output_dir=tmp_path / "scored")
    ml.evaluate([run.folder, base], data, protocol="knn", output_dir=tmp_path / "compared")
    ml.analyze(run.folder, data, max_images=2, output_dir=tmp_path / "analysed")
    extent = "1 step on 4 of the 24 training images"
    for name in ("run/report", "scored", "compared", "analysed"):
        page = (tmp_path / name / "report.html").read_text()
        assert f"trained from models/base with the recipe {recipe.stem}, for {extent}" in page
        assert (f"A short run: it took only {extent}" in page) == (name in ("run/report", "scored"))
        assert "no sign" not in page
        assert str(tmp_path) not in page


def test_the_worst_photos_are_those_with_the_lowest_iou(monkeypatch):
    scorer = SegmentationScorer(tiny_processor(), 2)
    small_object, halves = torch.zeros(2, 10, 10, dtype=torch.long)
    small_object[0, :2] = 1
    halves[:5] = 1
    predictions = iter([(halves.roll(1, 0), None, None), (0 * halves, None, None)])
    monkeypatch.setattr("modeling_locality.analysis.protocols.segmentation.segment", lambda *_: next(predictions))
    image = torch.zeros(3, 10, 10, dtype=torch.uint8)
    masks = {"shifted": halves, "missed": small_object}
    scorer.add(None, [{"name": name, "image": image, "mask": mask} for name, mask in masks.items()])
    assert [example[:2] for example in scorer.log.worst] == [("missed", 0.49), ("shifted", pytest.approx(2 / 3))]


def test_an_overlay_leaves_the_background_untinted():
    photo = np.full((1, 2, 3), 99, np.uint8)
    drawn = np.array(MaskPrediction("a", np.array([[0, 1]], np.uint8), ["Background", "crack"], photo).overlay(False))
    assert (drawn == photo).all(-1).tolist() == [[True, False]]


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.parametrize("samples", [2, 3])
def test_curves_say_how_many_images_they_are_from(tmp_path, samples):
    scored = review(scores=(0.9, 0.9, 0.9))
    history = [{"step": step, "eval_loss": 1.0, "eval_mean_iou": 0.5, "eval_samples": samples} for step in (1, 2)]
    scored.curves = Curves.of(history, "mean_iou")
    assert plot_curves(scored, "model").axes[1].get_legend_handles_labels()[1] == [f"evaluation on {samples} images"]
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
        assert re.findall("<h2>(.*)</h2>", page.replace("<h2>Explorer", "")) == [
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
    assert '#000004">0</span>' in page  # the heat maps' colour scale


def test_an_overlay_has_a_legend_and_keeps_the_photos_size():
    prediction = MaskPrediction("a", np.zeros((90, 120), np.uint8), ["sky"], np.zeros((90, 120, 3), np.uint8))
    plain, labelled = (np.array(prediction.overlay(legend)) for legend in (False, True))
    assert np.array_equal(plain[:60], labelled[:60])
    assert len(np.unique(labelled[60:])) > 20
