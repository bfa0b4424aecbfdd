"""Running a study and tabulating it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ..core.errors import UserError
from ..core.files import LOCK_FILE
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
    root = Path(output_dir or f"runs/{plan.name}").expanduser()
    failures = [] if report_only else run_all(shard_of(plan.recipes(root), shard))
    if os.environ.get("RANK", "0") != "0":
        return StudyResult(failures)
    with FileLock(root / LOCK_FILE):  # shards may end together
        outcomes = read_outcomes(plan, root)
        if not any(outcome.results for outcome in outcomes):
            if report_only:
                raise UserError(f"{root} holds no finished run of this study.")
            return StudyResult(failures)
        tables = write_tables(outcomes, root)
        return StudyResult(failures, tables, write_study_report(plan, outcomes, tables, root))
