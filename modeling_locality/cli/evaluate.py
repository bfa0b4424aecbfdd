import dataclasses
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..data.options import DataOptions, MaskOptions
from ..data.records import split_role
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

logger = logging.getLogger(__name__)

_PROTOCOLS: dict[str, Callable[..., dict[str, Any]]] = {
    "knn": partial(score_features, "knn"),
    "linear": partial(score_features, "linear"),
    "hummingbird": score_hummingbird,
    "lost": score_lost,
}


def _holdout_of(model: Path) -> dict[str, Any] | None:
    """The `data` that a run held images out of, and their `fraction`."""
    run_file = (model.parent if model.name.startswith("checkpoint-") else model) / RUN_FILE
    return read_record(run_file).get("holdout") if run_file.exists() else None


def _score(protocol: str | None, model: str, data: DataOptions, *options: Any) -> dict[str, Any]:
    """A run that held images out is scored on those again, and not on the ones that it trained on."""
    holdout = None if data.eval_split or data.holdout_fraction else _holdout_of(Path(model))
    if holdout and holdout["data"] == resolved_name(data.data):
        data, holdout = dataclasses.replace(data, holdout_fraction=holdout["fraction"]), None
    results = (_PROTOCOLS[protocol] if protocol else score_model)(model, data, *options)
    if holdout and protocol is None and split_role(results["split"]) not in ("validation", "test"):
        logger.warning(
            f"The model trained on {holdout['data']}. If this is a copy of that data, the score includes its training "
            f"images: give `--holdout_fraction {holdout['fraction']}` to score only the ones that it held out."
        )
    return results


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
    results = _score(parsed.protocol, parsed.model, data, masks, options)
    if "per_class_iou" in results:
        print_table(("Class", "IoU"), zip(results["class_names"], results["per_class_iou"], strict=True))
    print_figures(results)
    if parsed.output_dir:
        path = Path(parsed.output_dir, "results.json")
        write_record(path, {"model": parsed.model, "data": parsed.data, "bf16": parsed.bf16} | results)
        print(f"Results: {path}")
