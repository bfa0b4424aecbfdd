"""Trains several conditions with several seeds, and tabulates the results."""

import logging
import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.files import (
    EFFECTS_FILE,
    REPORT_FILE,
    RUN_RESULTS_FILE,
    STUDY_FILES,
    SUMMARY_CSV_FILE,
    SUMMARY_MARKDOWN_FILE,
)
from ..core.output_folder import OutputFolder
from .in_memory import with_locations
from .studies.page import write_study_report
from .studies.plan import Study, scores_file
from .studies.running import evaluate_all, run_all, run_in_parallel
from .studies.tables import Table, differences, read_outcomes, write_tables
from .train import is_finished

logger = logging.getLogger(__name__)


@dataclass
class StudyResult:
    """What `study` returns. It has tables and a report only on the main process, once at least one run is finished."""

    failures: list[str] = field(default_factory=list)
    num_unfinished: int = 0
    tables: Sequence[Table] = ()
    report: Path | None = None
    differences: Table = field(default_factory=list)


def study(
    name: str | os.PathLike,
    /,
    *,
    output_dir: str | os.PathLike | None = None,
    shard: str = "0/1",
    parallel: int = 1,
    pause_after_minutes: float | None = None,
    report_only: bool = False,
    **keys: Any,
) -> StudyResult:
    """Finish a study's runs and write its tables and its report, as `locality study` does.

    Args:
        name: A shipped study's name, such as `studies/cpu-protocol`, or a YAML file.
        output_dir: Where the runs and the tables go. By default `runs/NAME`.
        shard: `I/N` trains only part I of N, counted from 0.
        parallel: Runs to train at once, each in its own process. A script needs `if __name__ == "__main__":`.
        pause_after_minutes: Save and stop after this time. The same call continues.
        report_only: Train nothing, and rebuild the tables and the report from the result files.
        keys: Recipe keys that override the base recipe, and `seeds`.

    Returns:
        The `tables` and each condition's `differences` from the first as rows of text, the path of the `report`, the
        runs' `failures`, and `num_unfinished`.
    """
    if parallel < 1 or (pause_after_minutes is not None and not pause_after_minutes > 0):
        raise UserError("`parallel` and `pause_after_minutes` must be above 0.")
    deadline = time.monotonic() + 60 * (pause_after_minutes or math.inf)
    plan = Study.load(os.fspath(name), with_locations(keys))
    root = Path(output_dir or f"runs/{plan.name}").expanduser()
    has_tables = all((root / name).exists() for name in (SUMMARY_CSV_FILE, SUMMARY_MARKDOWN_FILE, EFFECTS_FILE))
    output = OutputFolder(root, STUDY_FILES if has_tables and any(root.glob(f"*/seed-*/{RUN_RESULTS_FILE}")) else ())
    output.require_free(*STUDY_FILES)
    result = StudyResult()
    if not report_only:
        match = re.fullmatch(r"(\d+)/(\d+)", shard)
        if match is None or int(match[1]) >= int(match[2]):
            raise UserError(f"`shard` must be I/N with I from 0 to N-1, such as 0/2; got {shard!r}.")
        recipes = plan.recipes(root)[int(match[1]) :: int(match[2])]
        if pause_after_minutes and any(recipe.overwrite for recipe in recipes):
            raise UserError("With `overwrite`, a paused study would train its finished runs again. Use a new folder.")
        # This also checks every recipe, so that a mistake in the last one shows before any training.
        pending = [recipe for recipe in recipes if not is_finished(recipe)]
        logger.info(f"{len(recipes) - len(pending)} of {len(recipes)} runs are already finished.")
        result.failures = run_all(pending, deadline) if parallel == 1 else run_in_parallel(pending, deadline, parallel)
        result.num_unfinished = sum(not (recipe.output_dir / RUN_RESULTS_FILE).exists() for recipe in recipes)
    if os.environ.get("RANK", "0") != "0":
        return result
    if plan.evaluation and not report_only and result.num_unfinished <= len(result.failures):
        result.failures += evaluate_all(recipes, plan.evaluation, deadline)
        result.num_unfinished = sum(not scores_file(each.output_dir, plan.evaluation).exists() for each in recipes)
    with output.locked(wait=True):  # two shards that share the folder may finish at the same time
        outcomes = read_outcomes(plan, root)
        if not any(outcome.results for outcome in outcomes):
            if report_only:
                raise UserError(f"{root} holds no finished run of this study.")
            return result
        with output.writing("the study's tables") as stage:
            tables = write_tables(outcomes, stage)
            write_study_report(plan, outcomes, tables, stage)
    result.tables = tables
    result.differences = differences(outcomes)
    result.report = root / REPORT_FILE
    return result
