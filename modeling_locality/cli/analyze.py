from collections.abc import Sequence
from pathlib import Path

from ..analysis.findings import headline
from ..core.storage import Json
from ..data.inputs import DEMO_PHOTOS
from ..data.options import DataOptions
from ..jobs.analyze import compare
from .flags import Parser, flags_for
from .printing import print_table

_SETTINGS = ("image_size", "batch_size", "renormalize", "outlier_ratio", "outlier_threshold", "probes", "device")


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
    parser.flags_of(DataOptions, omit=("train_split", "max_train_samples", "holdout_fraction", "class_names"))
    parsed = parser.parse(arguments)

    limit = parsed.max_images if parsed.max_images is not None else parsed.max_eval_samples
    data: Json = flags_for(parsed, DataOptions) | {"data": parsed.data or DEMO_PHOTOS, "max_eval_samples": limit}
    settings = {name: getattr(parsed, name) for name in _SETTINGS}
    results, report = compare(parsed.models, DataOptions(**data), Path(parsed.output_dir), **settings)
    for result in results:
        for title, text, command in result.verdict:
            print(f"{result.name}: {title}. {text}" + (f"\n  {command}" if command else ""))
        for note in result.probes["notes"] if result.probes else ():
            print(f"{result.name}: {note}")
    print_table(("Model", *headline(results[0])), ((result.name, *headline(result).values()) for result in results))
    print(f"Report: {report}")
