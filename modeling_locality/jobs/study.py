"""Running a study and tabulating it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UserError
from ..core.files import REPORT_FILE, STUDY_FILES
from ..core.output_folder import OutputFolder
from ..studies.page import write_study_report
from ..studies.plan import Study
from ..studies.running import run_all, shard_of
from ..studies.tables import Table, read_outcomes, write_tables


@dataclass
class StudyResult:
    """The tables and the report are there only on the main process, and once a run is finished."""

    failures: list[str]
    tables: Sequence[Table] = ()
    report: Path | None = None


def study(
    name: str,
    overrides: Mapping[str, object],
    *,
    output_dir: str | None = None,
    shard: str = "0/1",
    report_only: bool = False,
) -> StudyResult:
    """Finish a study's runs, or one shard of them, and write its tables and its report."""
    plan = Study.load(name, overrides)
    output = OutputFolder(output_dir or f"runs/{plan.name}")
    output.require_free(*STUDY_FILES)
    root = output.path
    failures = [] if report_only else run_all(shard_of(plan.recipes(root), shard))
    if os.environ.get("RANK", "0") != "0":
        return StudyResult(failures)
    with output.locked(wait=True):  # shards may end together
        outcomes = read_outcomes(plan, root)
        if not any(outcome.results for outcome in outcomes):
            if report_only:
                raise UserError(f"{root} holds no finished run of this study.")
            return StudyResult(failures)
        with output.writing("the study's tables") as stage:
            tables = write_tables(outcomes, stage)
            write_study_report(plan, outcomes, tables, stage)
        return StudyResult(failures, tables, root / REPORT_FILE)
