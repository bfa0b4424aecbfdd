"""Suggests what to do next, from a trained model's scores and curves. docs/train.md lists the rules."""

from collections.abc import Iterator

import numpy as np

from ..core.errors import some
from ..metrics.review import SCORE_TITLES, Review


def _training(review: Review) -> Iterator[str]:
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


def _suspect_labels(review: Review) -> Iterator[str]:
    median = float(np.median(review.log.scores))
    suspects = [example.name for example in review.log.worst if example.score < review.suspect_below * median]
    if suspects and median > 0.5:  # a weak model disagrees with correct labels too
        yield (
            f"Labels that may be wrong: {some(suspects)}. The model disagrees with them far more than with a typical "
            "image's. Compare them under “The worst images”."
        )


def advice(review: Review) -> list[str]:
    found = [*_training(review), *_rare_classes(review), *_suspect_labels(review)]
    return found or ["The figures show no sign of too short a run, overfitting, too rare a class or wrong labels."]
