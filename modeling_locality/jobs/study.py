"""`study`."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.files import REPORT_FILE, RUN_RESULTS_FILE, STUDY_FILES
from ..core.output_folder import OutputFolder
from .in_memory import with_locations
from .studies.page import write_study_report
from .studies.plan import Study
from .studies.processes import run_side_by_side
from .studies.running import run_all, shard_of
from .studies.tables import Table, read_outcomes, write_tables


@dataclass
class StudyResult:
    """The tables and the report are there only on the main process, and once a run is finished."""

    failures: list[str] = field(default_factory=list)
    num_unfinished: int = 0
    tables: Sequence[Table] = ()
    report: Path | None = None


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
        shard: `I/N` runs only share I of N, counted from 0.
        parallel: Runs at once, each in its own process. A script then needs `if __name__ == "__main__":`.
        pause_after_minutes: Save and stop after this time. The same call continues.
        report_only: Train nothing, and rebuild the tables and the report from the result files.
        keys: Recipe keys that override the base recipe, and `seeds`.

    Returns:
        The `tables` as rows of text, the path of the `report`, the runs' `failures`, and `num_unfinished`.
    """
    if parallel < 1 or (pause_after_minutes is not None and not pause_after_minutes > 0):
        raise UserError("`parallel` and `pause_after_minutes` must be above 0.")
    deadline = time.monotonic() + 60 * (pause_after_minutes or math.inf)
    plan = Study.load(os.fspath(name), with_locations(keys))
    output = OutputFolder(output_dir or f"runs/{plan.name}")
    output.require_free(*STUDY_FILES)
    root, result = output.path, StudyResult()
    if not report_only:
        recipes = shard_of(plan.recipes(root), shard)
        if pause_after_minutes and any(recipe["overwrite"] for recipe in recipes):
            raise UserError("With `overwrite`, every piece would train the finished runs again. Use a new folder.")
        result.failures = run_all(recipes, deadline) if parallel == 1 else run_side_by_side(recipes, deadline, parallel)
        result.num_unfinished = sum(not Path(recipe["output_dir"], RUN_RESULTS_FILE).exists() for recipe in recipes)
    if os.environ.get("RANK", "0") != "0":
        return result
    with output.locked(wait=True):  # shards may end together
        outcomes = read_outcomes(plan, root)
        if not any(outcome.results for outcome in outcomes):
            if report_only:
                raise UserError(f"{root} holds no finished run of this study.")
            return result
        with output.writing("the study's tables") as stage:
            tables = write_tables(outcomes, stage)
            write_study_report(plan, outcomes, tables, stage)
        result.tables, result.report = tables, root / REPORT_FILE
        return result
