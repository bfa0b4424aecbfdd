"""What to do next, by fixed rules on a review's figures. docs/train.md states them."""

from collections.abc import Iterator

import numpy as np

from ..core.errors import some
from ..metrics.review import SCORE_TITLES, Review

RISE, FALL, LOSS_RISE = 0.01, 0.02, 1.15
RARE, WEAK = 0.02, 0.6  # a rare class has under 2% of the labels, and a weak one under 0.6 of the mean score


def _training(review: Review) -> Iterator[str]:
    losses, held_out, scores = ([value for _, value in curve] for curve in review.curves[:3])
    if len(scores) < 2:
        return
    title, is_fitting = SCORE_TITLES[review.score], len(losses) < 2 or losses[-1] < losses[0]
    if review.curves.samples not in (None, review.results["samples"]):
        title += f" on the {review.curves.samples} images that were scored while training, a rough guide,"
    middle = scores[(len(scores) - 1) // 2]
    cure = "More labelled images help most. `--early_stopping_patience 3 --eval_steps 0.1` keeps the best checkpoint."
    if is_fitting and scores[-1] < max(scores) - FALL:
        yield f"Overfitting: {title} peaked at {max(scores):.1%} and ended at {scores[-1]:.1%}. {cure}"
    elif scores[-1] > middle + RISE:
        yield (
            f"Still improving: {title} rose from {middle:.1%} to {scores[-1]:.1%} in the second half of the run. "
            "Try twice the `--max_minutes`, or twice the steps."
        )
    elif is_fitting and held_out and held_out[-1] > LOSS_RISE * min(held_out):
        yield f"Overfitting: the evaluation loss rose from {min(held_out):.3f} to {held_out[-1]:.3f}. {cure}"


def _rare_classes(review: Review) -> Iterator[str]:
    scores = {index: review.class_scores[index] or 0.0 for index in review.worst_first}
    mean = sum(scores.values()) / len(scores)
    limit = min(RARE, 0.5 / len(scores))  # among a thousand even classes, none is rare
    rare = [
        f"“{review.class_names[index]}” ({review.share(index):.2%} of the {review.unit}, {review.class_title} "
        f"{score:.1%})"
        for index, score in scores.items()
        if review.share(index) < limit and score < WEAK * mean
    ]
    if rare:
        yield f"Too rare to learn well: {some(rare)}. Label more images that show them, or merge them into others."


def _suspect_labels(review: Review) -> Iterator[str]:
    median = float(np.median(review.log.scores))
    suspects = [example.name for example in review.log.worst if example.score < review.suspect_below * median]
    if suspects and median > 0.5:  # a weak model's disagreement says nothing
        yield (
            f"Labels that may be wrong: {some(suspects)}. The model disagrees with them far more than with a typical "
            "image's. Compare them under “The worst images”."
        )


def advice(review: Review) -> list[str]:
    found = [*_training(review), *_rare_classes(review), *_suspect_labels(review)]
    return found or ["The figures show no sign of too short a run, overfitting, too rare a class or wrong labels."]
