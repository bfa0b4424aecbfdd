"""The report on a trained model: its score, its classes, its mistakes, and what to do next."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image, ImageOps

from ..core.errors import some
from ..metrics.image_log import THUMBNAIL_SIDE, Example
from ..metrics.review import SCORE_TITLES, Review
from . import plots
from .advice import advice
from .overlays import overlay, with_legend
from .page import Section, data_url, write_page
from .plots import picture

MAX_CONFUSED_CLASSES = 20
MAX_LISTED_CLASSES = 200

_GAP = 6


def _curves(review: Review) -> Figure | None:
    curves = review.curves
    if max(len(curves.training_loss), len(curves.score)) < 2:
        return None
    figure, axes = plots.panels(["Loss", SCORE_TITLES[review.score]])
    loss_axis, score_axis = axes[0]
    for axis, points, label in (
        (loss_axis, curves.training_loss, "training"),
        (loss_axis, curves.evaluation_loss, "evaluation"),
        (score_axis, curves.score, "evaluation"),
    ):
        steps, values = [step for step, _ in points], [value for _, value in points]
        axis.plot(steps, values, marker=".", label=label, color="C0" if label == "training" else "C1")
        axis.set_xlabel("Training step")
    loss_axis.legend()
    score_axis.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _classes(review: Review) -> Section:
    table = [["Class", review.class_title, f"Share of the {review.unit}", "Most often mistaken for"]]
    shades = {}
    for index in review.worst_first[:MAX_LISTED_CLASSES]:
        score, other = review.class_scores[index] or 0.0, review.commonest_mistake(index)
        mistake = "" if other is None else f"{review.class_names[other]} ({review.taken_for(index, other):.0%})"
        shades[len(table), 1] = score
        table.append([review.class_names[index], f"{score:.1%}", f"{review.share(index):.2%}", mistake])
    text = f"The worst first, and at most {MAX_LISTED_CLASSES}."
    absent = [name for index, name in enumerate(review.class_names) if not review.share(index)]
    if absent:
        text += f" Not in the labels of these images: {some(absent, 10)}."
    return Section(f"{review.class_title} by class", text, table=table, shades=shades)


def _confusion(review: Review) -> Section:
    rows = review.worst_first[:MAX_CONFUSED_CLASSES]
    columns = sorted({*rows, *(other for other in map(review.commonest_mistake, rows) if other is not None)})
    table = [["Truth, and what was predicted", *(review.class_names[index] for index in columns)]]
    shades: dict[tuple[int, int], float] = {}
    for truth in sorted(rows):
        shares = [review.taken_for(truth, prediction) for prediction in columns]
        shades |= {(len(table), column): share for column, share in enumerate(shares, 1)}
        table.append([review.class_names[truth], *(f"{share:.0%}" if share >= 0.005 else "" for share in shares)])
    text = f"Each row is a true class, and shows where its {review.unit} went."
    if len(rows) < len(review.worst_first):
        text += f" These are the {len(rows)} worst classes."
    return Section("Confusion matrix", text, table=table, shades=shades)


def _example(example: Example, review: Review) -> tuple[str, str]:
    names, picture = review.class_names, Image.fromarray(example.photo)
    if isinstance(example.truth, np.ndarray):
        caption = f"{example.name}: {example.score:.0%} of its pixels are right"
        panels = [picture, overlay(example.photo, example.truth), overlay(example.photo, example.prediction)]
        step = picture.width + _GAP
        strip = Image.new("RGB", (max(3 * step - _GAP, THUMBNAIL_SIDE), picture.height), "white")
        for place, panel in enumerate(panels):
            strip.paste(panel, (place * step, 0))
        picture = with_legend(strip, names, np.union1d(example.truth, example.prediction).tolist())
    else:
        caption = (
            f"{example.name}: labelled “{names[example.truth]}” (probability {example.score:.0%}), predicted "
            f"“{names[example.prediction]}”"
        )
        picture = ImageOps.contain(picture, (160, 160), Image.Resampling.NEAREST)
    return caption, data_url(picture)


def review_sections(review: Review, folder: Path, curves_name: str = "curves") -> list[Section]:
    results = review.results
    scores = [[title, f"{results[name]:.1%}"] for name, title in SCORE_TITLES.items() if name in results]
    layout = "From left to right: the photo, the truth and the prediction." if review.unit == "pixels" else ""
    return [
        Section(
            "Scores",
            "The interval is a bootstrap over images. It shows what other images like these might score, and is too "
            "narrow for frames of one video.",
            table=[["Score", "Value"], *scores],
        ),
        Section(
            "Training",
            "The evaluation loss is plain cross-entropy, and the training loss may have further terms. With "
            "`progress_samples`, the evaluation curves are of that many images.",
            picture(folder, curves_name, lambda: _curves(review)),
        ),
        _classes(review),
        _confusion(review),
        Section("The worst images", layout, [_example(example, review) for example in review.log.worst]),
        Section("Typical images", layout, [_example(example, review) for example in review.log.typical]),
    ]


def write_reviews(
    folder: Path,
    reviews: Sequence[tuple[str, Review]],
    appendix: Sequence[Section] = (),
    opening: Sequence[Section] = (),
) -> Path:
    """Write one page on these named models. The `appendix` is folded away, before the advice."""
    sections, last = list(opening), []
    for index, (name, review) in enumerate(reviews):
        own = review_sections(review, folder, f"curves_{index + 1}")
        own.append(Section("What to do next", points=advice(review)))
        if len(reviews) > 1:
            own = [replace(section, title=f"{section.title}: {name}") for section in own]
        sections += own[:-1]
        last.append(own[-1])
    folded = [replace(section, is_folded=True) for section in appendix]
    summaries = [(name, review.opening) for name, review in reviews]
    return write_page(folder, "Model report", summaries, [], [*sections, *folded, *last])
