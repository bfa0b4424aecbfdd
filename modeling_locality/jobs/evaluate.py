"""`evaluate`."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..backbones.loading import ModelSource, announce, as_sources, is_list_of_models, source_name
from ..core.errors import UserError
from ..core.files import (
    CHECKPOINT_PREFIX,
    CURVES_FILES,
    METRICS_FILE,
    REPORT_FILE,
    RUN_FILE,
    SCORES_FILE,
    SECOND_REPORT_FILE,
    SUMMARY_CSV_FILE,
    TRAINER_STATE_FILE,
)
from ..core.locations import is_local_path, resolved_name, shown_name
from ..core.output_folder import OutputFolder
from ..core.storage import Json, read_json, read_record, record_text, write_record
from ..core.validation import require_choice
from ..data.options import DATA_VERSION, DataOptions, MaskOptions
from ..data.records import split_role
from ..protocols.comparison import compared
from ..protocols.options import EvaluationOptions
from ..protocols.registry import PROTOCOLS
from ..protocols.scored import Scored
from ..reports.review import Curves, Review
from ..reports.scores import Scores, comparison_section
from ..tasks.registry import open_task_model
from .in_memory import data_location
from .options import require_known, values_of

if TYPE_CHECKING:
    import datasets

logger = logging.getLogger(__name__)


def evaluate(
    model: ModelSource | Sequence[ModelSource],
    data: "str | os.PathLike | datasets.Dataset | datasets.DatasetDict",
    *,
    protocol: str | None = None,
    output_dir: str | os.PathLike | None = None,
    **options: Any,
) -> Scores:
    """Score a model with its own head, or score its frozen features, as `locality evaluate` does.

    Args:
        model: A Hub id, a folder or a model, or a list of them.
        data: A Hub id, a folder, a zip, or a `Dataset` or `DatasetDict`, with labels or masks.
        protocol: `knn`, `linear`, `hummingbird` or `lost`. By default, the model's own accuracy or mIoU.
        output_dir: Also write `results.json` here, and for a model's own head or a list of models `report.html`.
        options: The command's other flags, such as `eval_split`, `ignore_index`, `input_size` or `device`.

    Returns:
        What `results.json` holds. A list of models gives one such record each under `models`, where `difference`
        holds each score less the first model's. For the main score, `difference_interval` holds the 95% paired
        bootstrap interval of that, and `outcome` is `better`, `worse` or `no clear difference`.
    """
    if protocol is not None:
        require_choice("protocol", protocol, PROTOCOLS)
    require_known(options, DataOptions, MaskOptions, EvaluationOptions)
    data_options = DataOptions(**values_of(DataOptions, options | {"data": data_location(data)}))
    masks = MaskOptions(**values_of(MaskOptions, options))
    settings = EvaluationOptions(**values_of(EvaluationOptions, options))

    if protocol is not None and settings.average_flips:
        raise UserError("`average_flips` applies to a segmenter's own head, not to a `protocol`.")

    is_comparison = is_list_of_models(model)

    output = None if output_dir is None else OutputFolder(output_dir)
    if output is not None:
        output.require_free(SCORES_FILE)
        if protocol is None or is_comparison:
            output.require_free(report_path(output.path).name, CURVES_FILES)
    sources = as_sources(model)
    announce(sources[0], settings.device, settings.bf16)
    results, reviews = [], []
    for source in sources:
        result = _score(protocol, source, sources, data_options, masks, settings)
        if "review" in result.record:
            reviews.append((shown_name(source_name(source)), _with_curves(result.record.pop("review"), source)))
        details = {"model": source_name(source), "data": data_options.data, "bf16": settings.bf16}
        results.append(result._replace(record=details | result.record))
    record = {"models": compared(results)} if is_comparison else results[0].record
    if output is not None:
        with output.writing("the results") as stage:
            write_record(stage / SCORES_FILE, record)
            if reviews or is_comparison:
                from ..reports.review_page import write_reviews  # matplotlib is slow to import

                opening = [comparison_section(record["models"])] if is_comparison else []
                write_reviews(stage, reviews, opening=opening).rename(stage / report_path(output.path).name)
    return Scores(json.loads(record_text(record)))


def report_path(folder: Path) -> Path:
    """Return where the page goes, so that it does not replace that of an analysis or a study."""
    has_report = (folder / METRICS_FILE).exists() or (folder / SUMMARY_CSV_FILE).exists()
    return folder / (SECOND_REPORT_FILE if has_report else REPORT_FILE)


def _with_curves(review: Review, source: ModelSource) -> Review:
    state_file = Path(source_name(source), TRAINER_STATE_FILE).expanduser()
    if not isinstance(source, nn.Module) and is_local_path(str(state_file)):
        review.curves = Curves.of(read_json(state_file)["log_history"], review.score)
    return review


def _run_of(model: ModelSource) -> Json:
    """Return the `run.json` of the run that made a model, or nothing."""
    folder = Path(source_name(model)).expanduser()
    run_file = (folder.parent if folder.name.startswith(CHECKPOINT_PREFIX) else folder) / RUN_FILE
    return read_record(run_file) if is_local_path(str(run_file)) else {}


def _deciding_runs(source: ModelSource, others: Sequence[ModelSource]) -> list[Json]:
    """Return the runs whose holdout a model is scored on: its own, or without one those of the other models."""
    own = _run_of(source)
    return [own] if own else [run for run in map(_run_of, others) if run]


def _score(
    protocol: str | None,
    source: ModelSource,
    others: Sequence[ModelSource],
    data: DataOptions,
    masks: MaskOptions,
    options: EvaluationOptions,
) -> Scored:
    """A run that held images out is scored on those again, and not on the ones that it trained on."""
    runs = _deciding_runs(source, others)
    holdout = None
    if not data.eval_split and not data.holdout_fraction:
        holdout = next((run["holdout"] for run in runs if run.get("holdout")), None)
    if holdout and holdout["data"] == resolved_name(data.data):
        data, holdout = dataclasses.replace(data, holdout_fraction=holdout["fraction"]), None
    if data.holdout_fraction:
        version = min((run.get("data_version", 1) for run in runs), default=DATA_VERSION)
        data = dataclasses.replace(data, data_version=version)
    if protocol is not None:
        return PROTOCOLS[protocol](source, data, masks, options)
    task, model, processor = open_task_model(source, options.device)
    # Away from its run's folder, a model's processor tells its data version: version 1 saved no `intensity`.
    if data.holdout_fraction and not runs and getattr(processor, "intensity", None) is None:
        data = dataclasses.replace(data, data_version=1)
    scores = task.evaluate(model, processor, data, masks, options)
    if holdout and _run_of(source) and split_role(scores["split"]) not in ("validation", "test"):
        logger.warning(
            f"The model trained on {holdout['data']}. If this is a copy of that data, the score includes its training "
            f"images: give `--holdout_fraction {holdout['fraction']}` to score only the ones that it held out."
        )
    return Scored(scores, task.main_score, scores["review"].log.counts if "review" in scores else [])
