"""Running a study's share of runs."""

import gc
import logging
import re
import time
from collections.abc import Sequence

import torch.distributed as dist

from ...core.errors import Paused, RunError, UserError
from ...recipes.recipe import Recipe
from ..run_folder import RunFolder
from ..train import run_recipe

logger = logging.getLogger(__name__)


def shard_of(recipes: Sequence[Recipe], shard: str) -> Sequence[Recipe]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if match is None or int(match[1]) >= int(match[2]):
        raise UserError(f"`shard` must be I/N with I from 0 to N-1, such as 0/2; got {shard!r}.")
    return recipes[int(match[1]) :: int(match[2])]


def unfinished(recipes: Sequence[Recipe]) -> list[Recipe]:
    pending = []
    for recipe in recipes:  # so that a mistake in the last condition shows now, and not in a day
        recipe.check()
        folder = RunFolder(recipe)
        if not folder.holds_only_results:
            folder.require_usable()
        if not folder.is_finished:
            pending.append(recipe)
    return pending


def run_all(recipes: Sequence[Recipe], deadline: float) -> list[str]:
    """Finish every run, whatever happens to the others, and return the failures. A signal or the deadline stops all."""
    pending, failures = unfinished(recipes), []
    for number, recipe in enumerate(pending, 1):
        # Under a launcher only training can stop, since all processes must agree on it.
        if number > 1 and time.monotonic() >= deadline and not dist.is_initialized():
            break
        logger.info(
            f"Run {number} of {len(pending)} ({len(recipes) - len(pending)} were finished): {recipe['output_dir']}"
        )
        try:
            run_recipe(recipe, deadline)
        except Paused as pause:
            logger.info(f"The time is up. {pause}")
            break
        except Exception as error:
            is_expected = isinstance(error, UserError | RunError)
            if not is_expected and dist.is_initialized():
                raise  # the other processes may not have failed with this one
            failures.append(f"{recipe['output_dir']}: {error}")
            logger.error(f"This run failed: {error}", exc_info=not is_expected)
        gc.collect()
    return failures
