from collections.abc import Sequence
from pathlib import Path

from ..core.files import SCORES_FILE
from ..data.options import DataOptions, MaskOptions
from ..jobs.evaluate import evaluate, report_path
from ..protocols.options import EvaluationOptions
from ..protocols.registry import PROTOCOLS
from .flags import Parser, flags_for
from .printing import print_table


def run(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub id or a folder. Several are compared.")
    parser.flag("protocol", str, f"One of {', '.join(PROTOCOLS)}. By default, the model's own accuracy or mIoU.")
    parser.flag("output_dir", str, f"Where {SCORES_FILE} and the report go. Without it the results are only printed.")
    parser.flags_of(DataOptions, required=("data",))
    parser.flags_of(MaskOptions)
    parser.flags_of(EvaluationOptions)
    parsed = parser.parse(arguments)

    options = flags_for(parsed, DataOptions, MaskOptions, EvaluationOptions)
    models = parsed.models if len(parsed.models) > 1 else parsed.models[0]
    results = evaluate(models, protocol=parsed.protocol, output_dir=parsed.output_dir, **options)
    for header, rows in results.tables():
        print_table(header, rows)
    if parsed.output_dir:
        print(f"Results: {Path(parsed.output_dir, SCORES_FILE)}")
        if not parsed.protocol or "models" in results:
            print(f"Report: {report_path(Path(parsed.output_dir).expanduser())}")
