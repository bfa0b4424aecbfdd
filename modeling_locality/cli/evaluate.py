import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..data.options import DataOptions, MaskOptions
from ..data.sources import resolved_name
from ..errors import UserError
from ..evaluation.frozen import score_features
from ..evaluation.hummingbird import score_hummingbird
from ..evaluation.lost import score_lost
from ..evaluation.options import EvaluationOptions
from ..evaluation.supervised import score_model
from ..hub.card import RUN_FILE
from ..storage import read_record, write_record
from .flags import Parser, options_from
from .printing import print_figures, print_table

_PROTOCOLS: dict[str, Callable[..., dict[str, Any]]] = {
    "knn": partial(score_features, "knn"),
    "linear": partial(score_features, "linear"),
    "hummingbird": score_hummingbird,
    "lost": score_lost,
}


def _as_trained(data: DataOptions, model: Path) -> DataOptions:
    """A run that held images out is scored on those again, and not on the ones that it trained on."""
    run_file = (model.parent if model.name.startswith("checkpoint-") else model) / RUN_FILE
    holdout = read_record(run_file).get("holdout") if run_file.exists() else None
    if data.eval_split or data.holdout_fraction or not holdout or holdout["data"] != resolved_name(data.data):
        return data
    return dataclasses.replace(data, holdout_fraction=holdout["fraction"])


def run(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate")
    parser.add_argument("model", help="A Hub id or a folder.")
    parser.flag("protocol", str, f"One of {', '.join(_PROTOCOLS)}. By default, the model's own accuracy or mIoU.")
    parser.flag("output_dir", str, "Where results.json goes. Without it the results are only printed.")
    parser.flags_of(DataOptions, required=("data",))
    parser.flags_of(MaskOptions)
    parser.flags_of(EvaluationOptions)
    parsed = parser.parse(arguments)
    if parsed.protocol not in (None, *_PROTOCOLS):
        raise UserError(f"`protocol` must be one of {', '.join(_PROTOCOLS)}; got {parsed.protocol!r}.")

    data, masks, options = (options_from(parsed, kind) for kind in (DataOptions, MaskOptions, EvaluationOptions))
    score = _PROTOCOLS.get(parsed.protocol, score_model)
    results = score(parsed.model, _as_trained(data, Path(parsed.model)), masks, options)
    if "per_class_iou" in results:
        print_table(("Class", "IoU"), zip(results["class_names"], results["per_class_iou"], strict=True))
    print_figures(results)
    if parsed.output_dir:
        path = Path(parsed.output_dir, "results.json")
        write_record(path, {"model": parsed.model, "data": parsed.data, "bf16": parsed.bf16} | results)
        print(f"Results: {path}")
