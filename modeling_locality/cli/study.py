from collections.abc import Sequence

from ..core.devices import keep_freed_memory
from ..core.errors import RunError
from ..recipes.files import shipped_names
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
    parser.flag("parallel", int, "Runs at once, each in its own process.", 1)
    parser.flag("pause_after_minutes", float, "Save and stop after this time. The same command continues.")
    parser.flag("report_only", bool, "Train nothing; rebuild the tables and the report from the result files.", False)
    parsed, overrides = parser.parse_with_extras(arguments)

    from ..jobs.study import study  # the Trainer is slow to import, and `--help` does without it

    keep_freed_memory()
    flags = ("output_dir", "shard", "parallel", "pause_after_minutes", "report_only")
    result = study(parsed.study, **overrides, **{name: getattr(parsed, name) for name in flags})
    for header, *rows in filter(None, result.tables):
        print_table(header, rows)
    if result.report:
        print(f"Report: {result.report}")
    if result.failures:
        failures = "\n".join(result.failures)
        raise RunError(f"{len(result.failures)} runs failed; the same command tries them again.\n{failures}")
    if result.num_unfinished:
        print(f"Paused, with {result.num_unfinished} of the runs unfinished. The same command continues.")
