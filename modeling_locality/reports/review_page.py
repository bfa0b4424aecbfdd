"""Writes the report on a trained model: its scores, its classes, its mistakes, and what to do next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from ..core.errors import some
from ..core.provenance import Provenance
from ..metrics.image_log import THUMBNAIL_SIDE, Example
from ..metrics.review import NO_SCORE, SCORE_TITLES, Review
from . import plots
from .overlays import legend_entries, overlay
from .page import Section, data_url, recipe_section, write_page

MAX_CONFUSED_CLASSES = 20
MAX_LISTED_CLASSES = 200
MIN_STEPS = 100  # In a shorter run, a flat score may only mean that learning has not begun.


def _is_no_better_than_guessing(review: Review) -> bool:
    if review.guess is None or len(review.worst_first) < 2:  # with one class, guessing is always right
        return False
    return review.results[review.score] <= review.shares[review.guess] + 1e-6


def summary_text(review: Review) -> str:
    """Return the report's first sentences, which give the main score and the worst class."""
    results = review.results
    text = f"{SCORE_TITLES[review.score]} is {results[review.score]:.1%} on {results['samples']} images"
    if interval := results.get(f"{review.score}_interval"):
        text += f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})"
    if review.guess is not None:
        text += f". Always answering “{review.class_names[review.guess]}” scores {review.shares[review.guess]:.1%}"
        if _is_no_better_than_guessing(review):
            text += ", so the model does no better than guessing"
    worst, worst_score = next(iter(review.worst_first.items()))
    mistake = review.commonest_mistake(worst)
    if mistake is None:
        return f"{text}."
    return (
        f"{text}. The worst class is “{review.class_names[worst]}”, at {worst_score:.1%} "
        f"{review.class_title}. It is most often mistaken for “{review.class_names[mistake]}” "
        f"({review.confusion_rate(worst, mistake):.0%} of its {review.unit})."
    )


def plot_curves(review: Review, name: str) -> Figure | None:
    curves = review.curves
    if max(len(curves.training_loss), len(curves.score)) < 2:
        return None
    label = f"evaluation on {curves.samples} images" if curves.samples else "evaluation"
    figure, (loss_axis, score_axis) = plots.panels([name, name])
    loss_axis.set_ylabel("Loss")
    score_axis.set_ylabel(SCORE_TITLES[review.score])
    loss_axis.plot(list(curves.training_loss), list(curves.training_loss.values()), "C0.-", label="training")
    for axis, curve in ((loss_axis, curves.evaluation_loss), (score_axis, curves.score)):
        axis.plot(list(curve), list(curve.values()), "C1.-", label=label)
        axis.set_xlabel("Training step")
        axis.legend()
    score_axis.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _classes(review: Review) -> Section:
    table = [["Class", review.class_title, f"Share of the {review.unit}", "Most often mistaken for"]]
    shades = {}
    for index, score in list(review.worst_first.items())[:MAX_LISTED_CLASSES]:
        other = review.commonest_mistake(index)
        mistake = "" if other is None else f"{review.class_names[other]} ({review.confusion_rate(index, other):.0%})"
        shades[len(table), 1] = score
        table.append([review.class_names[index], f"{score:.1%}", f"{review.shares[index]:.2%}", mistake])
    text = f"The worst classes come first, and at most {MAX_LISTED_CLASSES} are listed."
    absent = [name for name, share in zip(review.class_names, review.shares, strict=True) if not share]
    if absent:
        text += f" These classes do not occur in the labels: {some(absent, 10)}."
    return Section(f"{review.class_title} by class", text, table=table, shades=shades)


def _confusion(review: Review) -> Section:
    rows = sorted(list(review.worst_first)[:MAX_CONFUSED_CLASSES])
    mistakes = [index for index in map(review.commonest_mistake, rows) if index is not None]
    columns = sorted({*rows, *mistakes})
    table = [["True class", *(review.class_names[index] for index in columns)]]
    shades = {}
    for row, truth in enumerate(rows, 1):
        table.append([review.class_names[truth]])
        for column, prediction in enumerate(columns, 1):
            rate = review.confusion_rate(truth, prediction)
            shades[row, column] = rate
            table[row].append(f"{100 * rate:.0f}" if rate >= 0.005 else "")
    text = f"Each row is a true class, and shows the percentage of its {review.unit} that was predicted as each class."
    if len(rows) < len(review.worst_first):
        text += f" These are the {len(rows)} worst classes."
    return Section("Confusion matrix", text, table=table, shades=shades, is_matrix=True)


def _panels(photo: np.ndarray, masks: Sequence[np.ndarray], names: Sequence[str]) -> Image.Image:
    """Return the photo, and beside it a copy under each mask."""
    step = photo.shape[1] + 6  # leaves a gap between the panels
    row = Image.new("RGB", (max(step * (1 + len(masks)), THUMBNAIL_SIDE), len(photo)), "white")
    row.paste(Image.fromarray(photo))
    for place, mask in enumerate(masks, 1):
        row.paste(overlay(photo, mask, names), (place * step, 0))
    return row


def _examples(title: str, examples: Sequence[Example], review: Review) -> Section:
    pictures = []
    ids: set[int] = set()
    for name, _, (caption, photo, masks, _) in examples:
        pictures.append((f"{name}: {caption}", data_url(_panels(photo, masks, review.class_names))))
        ids.update(np.unique(masks).tolist())
    legend = review.thumbnail_legend or legend_entries(review.class_names, ids)
    return Section(title, review.thumbnail_text, pictures, legend)


def _sections(name: str, review: Review, folder: Path, curves_name: str) -> list[Section]:
    scores = [[title, f"{review.results[key]:.1%}"] for key, title in SCORE_TITLES.items() if key in review.results]
    if review.guess is not None:
        scores.append(["Always answering the commonest class", f"{review.shares[review.guess]:.1%}"])
    scores_text = (
        "The interval is a bootstrap over images. It shows what other images like these might score, and is too "
        "narrow for frames of one video."
    )
    curves_text = "The evaluation loss is plain cross-entropy, and the training loss may have further terms."
    if review.curves.samples not in (None, review.results["samples"]):
        curves_text += (
            f" The evaluations during training scored {review.curves.samples} images and the final one scored "
            f"{review.results['samples']}, so these curves are only a rough guide to the final score."
        )
    return [
        Section("Scores", scores_text, table=[["Score", "Value"], *scores]),
        Section("Training", curves_text, plots.picture(folder, curves_name, partial(plot_curves, review, name))),
        _classes(review),
        _confusion(review),
        _examples("The worst images", review.log.worst, review),
        _examples("Typical images", review.log.typical, review),
    ]


def write_reviews(
    folder: Path,
    reviews: Sequence[tuple[str, Review]],
    appendix: Sequence[Section] = (),
    opening: Sequence[Section] = (),
    notes: Sequence[tuple[str, str]] = (),
) -> Path:
    """Write one page on these named models: the `opening`, each model's scores, the folded `appendix`, and advice."""
    summaries = []
    sections = list(opening)
    closing = [replace(section, is_folded=True) for section in appendix]
    closing += [recipe_section(name, review.provenance) for name, review in reviews]
    for number, (name, review) in enumerate(reviews, 1):
        suffix = f": {name}" if len(reviews) > 1 else ""
        for section in _sections(name, review, folder, f"curves_{number}"):
            sections.append(replace(section, title=section.title + suffix))
        closing.append(Section(f"What to do next{suffix}", points=advice(review)))
        summaries.append((name, f"{summary_text(review)} {review.provenance or ''}".strip()))
    return write_page(folder, "Model report", [*summaries, *notes], [], sections + closing)


def _plot_loss(losses: Mapping[int, float], name: str) -> Figure | None:
    if not losses:
        return None
    figure, [axis] = plots.panels([name])
    axis.plot(list(losses), list(losses.values()), "C0.-")
    axis.set(xlabel="Training step", ylabel="Training loss")
    return figure


def write_unscored(
    folder: Path,
    name: str,
    provenance: Provenance,
    losses: Mapping[int, float],
    appendix: Sequence[Section],
    opening: Sequence[Section],
) -> Path:
    """Write the page of a run that held nothing out: its training loss by step, and the folded `appendix`."""
    curve = plots.picture(folder, "curves_1", partial(_plot_loss, losses, name))
    text = "The training loss does not tell how good the model is. For a score, run `locality evaluate` on other data."
    folded = [replace(section, is_folded=True) for section in appendix]
    sections = [*opening, Section("Training", text, curve), *folded, recipe_section(name, provenance)]
    return write_page(folder, "Model report", [(name, f"{NO_SCORE} {provenance}")], [], sections)


def _short_run(review: Review) -> Iterator[str]:
    run = review.provenance
    if run is None:
        return
    last_step = max([run.steps, *review.curves.score])  # the kept weights may be from an earlier step
    if last_step < MIN_STEPS or (last_step == run.steps and run.used_images < run.available_images):
        yield f"A short run: it took only {run.extent}. Raise `--max_minutes`, or the number of steps or epochs."


def _training_advice(review: Review) -> Iterator[str]:
    losses = list(review.curves.training_loss.values())
    eval_losses = list(review.curves.evaluation_loss.values())
    scores = list(review.curves.score.values())
    if len(scores) < 2:
        return
    loss_has_fallen = len(losses) < 2 or losses[-1] < losses[0]
    title = SCORE_TITLES[review.score]
    if review.curves.samples not in (None, review.results["samples"]):
        title += f" on the {review.curves.samples} images that were scored during training"
    middle = scores[(len(scores) - 1) // 2]
    fix = "More labelled images help most. `--early_stopping_patience 3 --eval_steps 0.1` keeps the best checkpoint."
    if loss_has_fallen and scores[-1] < max(scores) - 0.02:
        yield f"Overfitting: {title} peaked at {max(scores):.1%} and ended at {scores[-1]:.1%}. {fix}"
    elif scores[-1] > middle + 0.01:
        yield (
            f"Still improving: {title} rose from {middle:.1%} to {scores[-1]:.1%} in the second half of the run. "
            "Try twice the `--max_minutes`, or twice the steps."
        )
    elif loss_has_fallen and eval_losses and eval_losses[-1] > 1.15 * min(eval_losses):
        yield f"Overfitting: the evaluation loss rose from {min(eval_losses):.3f} to {eval_losses[-1]:.3f}. {fix}"


def _rare_classes(review: Review) -> Iterator[str]:
    scores = review.worst_first
    mean_score = sum(scores.values()) / len(scores)
    rare_below = min(0.02, 0.5 / len(scores))  # with a thousand balanced classes, a share under 2% is normal
    rare = []
    for index, score in scores.items():
        if review.shares[index] < rare_below and score < 0.6 * mean_score:
            share = f"{review.shares[index]:.2%} of the {review.unit}"
            rare.append(f"“{review.class_names[index]}” ({share}, {review.class_title} {score:.1%})")
    if rare:
        yield f"Too rare to learn well: {some(rare)}. Label more images that show them, or merge them into others."


def _can_judge_labels(review: Review) -> bool:
    return bool(np.median(review.log.scores) > 0.5)  # a weak model disagrees with correct labels too


def _suspect_labels(review: Review) -> Iterator[str]:
    median = float(np.median(review.log.scores))
    suspects = [example.name for example in review.log.worst if example.score < review.suspect_below * median]
    if suspects and _can_judge_labels(review):
        yield (
            f"Labels that may be wrong: {some(suspects)}. The model disagrees with them far more than with a typical "
            "image's. Compare them under “The worst images”."
        )


def _checks(review: Review) -> Iterator[str]:
    """Say which faults were looked for and not found, and which could not be looked for."""
    has_curve = len(review.curves.score) > 1
    checked = ["too short a run", "overfitting"] if has_curve else []
    checked += ["too rare a class", "wrong labels"] if _can_judge_labels(review) else ["too rare a class"]
    yield f"The figures show no sign of {' or of '.join(checked)}."
    if not has_curve:
        yield (
            "Not checked: whether the run was long enough, or overfitted. That needs two evaluations during training, "
            "as with `--eval_strategy steps --eval_steps 0.25`."
        )
    if not _can_judge_labels(review):
        yield "Not checked: whether labels are wrong. The model is too weak on a typical image to judge them."


def advice(review: Review) -> list[str]:
    """Suggest what to do next, from the scores and curves. docs/train.md lists the rules."""
    if _is_no_better_than_guessing(review):  # the other rules would read meaning into noise
        return [
            *_short_run(review),
            "No better than guessing: the model has not learned these classes. Check that the photos under “The worst "
            "images” still show what their labels are about at that size. Then train for more steps, or with few "
            "photos try the recipe `classification/fast`.",
        ]
    found = [*_short_run(review), *_training_advice(review), *_rare_classes(review), *_suspect_labels(review)]
    return found or list(_checks(review))
