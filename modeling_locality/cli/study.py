from collections.abc import Sequence

from ..core.allocator import keep_freed_memory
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
    parser.flag("report_only", bool, "Train nothing; rebuild the tables and the report from the result files.", False)
    parsed, overrides = parser.parse_with_extras(arguments)

    from ..jobs.study import study  # the Trainer is slow to import, and `--help` does without it

    keep_freed_memory()
    result = study(
        parsed.study, overrides, output_dir=parsed.output_dir, shard=parsed.shard, report_only=parsed.report_only
    )
    for header, *rows in filter(None, result.tables):
        print_table(header, rows)
    if result.report:
        print(f"Report: {result.report}")
    if result.failures:
        failures = "\n".join(result.failures)
        raise RunError(f"{len(result.failures)} runs failed; the same command tries them again.\n{failures}")
