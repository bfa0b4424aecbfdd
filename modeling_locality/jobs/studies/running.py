"""Trains a study's runs one after another."""

import gc
import logging
import re
import time
from collections.abc import Sequence

import torch.distributed as dist

from ...core.errors import Paused, RunError, UserError
from ...recipes.recipe import Recipe
from ..train import is_finished, run_recipe

logger = logging.getLogger(__name__)


def shard_of(recipes: Sequence[Recipe], shard: str) -> Sequence[Recipe]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if match is None or int(match[1]) >= int(match[2]):
        raise UserError(f"`shard` must be I/N with I from 0 to N-1, such as 0/2; got {shard!r}.")
    return recipes[int(match[1]) :: int(match[2])]


def unfinished(recipes: Sequence[Recipe]) -> list[Recipe]:
    """Return the recipes that still need training. All are checked, so a mistake in the last one shows at once."""
    return [recipe for recipe in recipes if not is_finished(recipe)]


def run_all(recipes: Sequence[Recipe], deadline: float) -> list[str]:
    """Train the unfinished runs, and return a message for each that failed. Only a signal or the deadline stops all."""
    pending = unfinished(recipes)
    failures = []
    for number, recipe in enumerate(pending, 1):
        # Under a launcher all processes must agree to stop, so the deadline is left to the training loop.
        if number > 1 and time.monotonic() >= deadline and not dist.is_initialized():
            break
        logger.info(f"Run {number} of {len(pending)} ({len(recipes) - len(pending)} finished): {recipe.output_dir}")
        try:
            run_recipe(recipe, deadline)
        except Paused as pause:
            logger.info(f"The time is up. {pause}")
            break
        except Exception as error:
            is_expected = isinstance(error, UserError | RunError)
            if not is_expected and dist.is_initialized():
                raise  # the other processes may still be in this run, so this one cannot move on to the next
            failures.append(f"{recipe.output_dir}: {error}")
            logger.error(f"This run failed: {error}", exc_info=not is_expected)
        gc.collect()
    return failures
