"""Trains a study's runs one after another."""

import gc
import logging
import time
from collections.abc import Sequence

import torch.distributed as dist

from ...core.errors import Paused, RunError, UserError
from ...recipes.recipe import Recipe
from ..train import run_recipe

logger = logging.getLogger(__name__)


def run_all(recipes: Sequence[Recipe], deadline: float) -> list[str]:
    """Train the runs, and return a message for each that failed. Only a signal or the deadline stops all."""
    failures = []
    for number, recipe in enumerate(recipes, 1):
        # Under a launcher all processes must agree to stop, so the deadline is left to the training loop.
        if number > 1 and time.monotonic() >= deadline and not dist.is_initialized():
            break
        logger.info(f"Run {number} of {len(recipes)}: {recipe.output_dir}")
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
