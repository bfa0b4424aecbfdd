from collections.abc import Sequence
from pathlib import Path

from ..analysis.findings import headline
from ..core.files import REPORT_FILE
from ..data.options import DataOptions
from ..jobs.analyze import NOT_FOR_ANALYSING, analyze
from .flags import Parser, flags_for
from .printing import print_table

_SETTINGS = (
    *("output_dir", "max_images", "image_size", "batch_size", "device"),
    *("renormalize", "outlier_ratio", "outlier_threshold", "probes"),
)


def run(arguments: Sequence[str]) -> None:
    parser = Parser("analyze")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub id or a folder. Several share one report.")
    parser.flag("output_dir", str, "Where the report goes.", "reports/analysis")
    parser.flag("max_images", int, "Use a fixed random subset of this size.")
    parser.flag("image_size", int | list[int], "Run at this size, or height and width, instead of the model's own.")
    parser.flag("batch_size", int, "Images per forward pass.", 8)
    parser.flag("renormalize", bool, "Renormalise attention over the patches.", True)
    parser.flag("outlier_ratio", float, "An outlier's norm is over this multiple of its image's median.", 3.0)
    parser.flag("outlier_threshold", float, "An absolute norm to use instead.")
    parser.flag("probes", bool, "Also test what the outlier tokens hold.", False)
    parser.flag("device", str, "By default the accelerator, if there is one.")
    parser.flags_of(DataOptions, omit=NOT_FOR_ANALYSING)
    parsed = parser.parse(arguments)

    settings = {name: getattr(parsed, name) for name in _SETTINGS}
    results = analyze(parsed.models, **flags_for(parsed, DataOptions), **settings)
    for result in results:
        for title, text, command in result.verdict:
            print(f"{result.name}: {title}. {text}" + (f"\n  {command}" if command else ""))
        for note in result.probes["notes"] if result.probes else ():
            print(f"{result.name}: {note}")
    print_table(("Model", *headline(results[0])), ((result.name, *headline(result).values()) for result in results))
    print(f"Report: {Path(parsed.output_dir, REPORT_FILE)}")
