from collections.abc import Sequence
from pathlib import Path

from ..core.files import SCORES_FILE
from ..data.options import DataOptions, MaskOptions
from ..jobs.evaluate import evaluate
from ..protocols.options import EvaluationOptions
from ..protocols.registry import PROTOCOLS
from .flags import Parser, flags_for
from .printing import print_figures, print_table


def run(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate")
    parser.add_argument("model", help="A Hub id or a folder.")
    parser.flag("protocol", str, f"One of {', '.join(PROTOCOLS)}. By default, the model's own accuracy or mIoU.")
    parser.flag("output_dir", str, f"Where {SCORES_FILE} goes. Without it the results are only printed.")
    parser.flags_of(DataOptions, required=("data",))
    parser.flags_of(MaskOptions)
    parser.flags_of(EvaluationOptions)
    parsed = parser.parse(arguments)

    options = flags_for(parsed, DataOptions, MaskOptions, EvaluationOptions)
    results = evaluate(parsed.model, protocol=parsed.protocol, output_dir=parsed.output_dir, **options)
    if "per_class_iou" in results:
        print_table(("Class", "IoU"), zip(results["class_names"], results["per_class_iou"], strict=True))
    print_figures(results)
    if parsed.output_dir:
        print(f"Results: {Path(parsed.output_dir, SCORES_FILE)}")
