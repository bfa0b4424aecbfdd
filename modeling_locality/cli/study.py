import os
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ..errors import RunError, UserError
from ..training.allocator import keep_freed_memory
from ..training.recipe_files import shipped_names
from .flags import Parser
from .printing import print_table


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        "study", "Every recipe key is also a flag, and overrides the base recipe. --seeds replaces the seeds."
    )
    studies = (name for name in shipped_names() if name.startswith("studies/"))
    parser.add_argument("study", help=f"A YAML file, or one of: {', '.join(studies)}.")
    parser.flag("output_dir", str, "Where the runs and the tables go. By default runs/STUDY.")
    parser.flag("shard", str, "Run only share I of N, from 0, such as 0/2.", "0/1")
    parser.flag("report_only", bool, "Train nothing; rebuild the tables and the report from the result files.", False)
    parsed, overrides = parser.parse_with_extras(arguments)

    from ..training.study_plan import Study
    from ..training.study_report import write_study_report
    from ..training.study_runs import run_all, shard_of
    from ..training.study_tables import read_outcomes, write_tables

    study = Study.load(parsed.study, overrides)
    root = Path(parsed.output_dir or f"runs/{study.name}").expanduser()
    keep_freed_memory()
    failures = [] if parsed.report_only else run_all(shard_of(study.recipes(root), parsed.shard))
    if os.environ.get("RANK", "0") == "0":
        with FileLock(root / ".lock"):  # shards may end together
            outcomes = read_outcomes(study, root)
            if any(outcome.results for outcome in outcomes):
                tables = write_tables(outcomes, root)
                for header, *rows in filter(None, tables):
                    print_table(header, rows)
                print(f"Report: {write_study_report(study, outcomes, tables, root)}")
            elif parsed.report_only:
                raise UserError(f"{root} holds no finished run of this study.")
    if failures:
        raise RunError(f"{len(failures)} runs failed; the same command tries them again.\n" + "\n".join(failures))
