"""Scores one model or compares several, with their own heads or with a protocol on their frozen features."""

import dataclasses
import functools
import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..analysis.protocols.collage import score_collage
from ..analysis.protocols.hummingbird import score_hummingbird, with_equal_norms
from ..analysis.protocols.lost import score_lost
from ..analysis.protocols.options import EvaluationOptions
from ..analysis.protocols.pooled import score_knn, score_linear
from ..analysis.protocols.scored import Scored, compared
from ..backbones.loading import ModelSource, announce, as_sources, source_name
from ..core import files
from ..core.errors import UserError
from ..core.locations import is_local_path, shown_name
from ..core.options import parse_options, require_choice
from ..core.output_folder import OutputFolder
from ..core.provenance import Provenance
from ..core.storage import read_json, record_text, write_record
from ..data.options import DataOptions, MaskOptions
from ..metrics.review import Curves, Review
from ..reports.scores import Scores, comparison_section
from ..tasks.registry import open_task_model
from .in_memory import data_location
from .migration import seen_photos

if TYPE_CHECKING:
    import datasets

PROTOCOLS = {
    "knn": score_knn,
    "linear": score_linear,
    "collage": score_collage,
    "hummingbird": score_hummingbird,
    "lost": score_lost,
}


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
        model: A Hub id, a folder or a model, or a list of them. Without `protocol`, an exported folder works too.
        data: A Hub id, a folder, a zip, or a `Dataset` or `DatasetDict`, with labels or masks.
        protocol: `knn`, `linear`, `collage`, `hummingbird` or `lost`. By default, the model's own accuracy or mIoU.
        output_dir: Also write `results.json` here, and for a model's own head or a list of models `report.html`.
        options: The command's other flags, such as `eval_split`, `ignore_index`, `input_size` or `device`.

    Returns:
        The contents of `results.json`. A list of models gives one such record each under `models`, where `difference`
        holds each score minus the first model's. For the main score, `difference_interval` holds that difference's 95%
        paired bootstrap interval, and `outcome` is `better`, `worse` or `no clear difference`.
    """
    if protocol is not None:
        require_choice("protocol", protocol, PROTOCOLS)
    options["data"] = data_location(data)
    data_options, masks, settings = parse_options(options, DataOptions, MaskOptions, EvaluationOptions)
    if data_options.holdout_fraction == 0:
        raise UserError("`--holdout_fraction 0` leaves nothing to score. Leave it out, or give `--eval_split`.")
    if protocol is not None and (settings.average_flips or settings.merge_tokens):
        raise UserError("`average_flips` and `merge_tokens` apply to a segmenter's own head, not to a `protocol`.")

    is_comparison = isinstance(model, list | tuple)
    output = None if output_dir is None else OutputFolder(output_dir)
    if output is not None:
        output.require_free(files.SCORES_FILE)
        if protocol is None or is_comparison:
            output.require_free(report_path(output.path).name, files.CURVES_FILES)
    sources = as_sources(model)
    announce(sources[0], settings.device, settings.bf16)
    if protocol == "hummingbird":
        settings = with_equal_norms(settings, sources)
    # Models that are compared are scored on the same photos, which none of them has trained on.
    seen = functools.reduce(operator.or_, (seen_photos(source, data_options.data) for source in sources))
    data_options = dataclasses.replace(data_options, seen=seen)
    results = []
    reviews = []
    for source in sources:
        result = _score(protocol, source, data_options, masks, settings)
        if result.review:
            reviews.append((shown_name(source_name(source)), _with_training(result.review, source)))
        details = {"model": source_name(source), "data": data_options.data, "bf16": settings.bf16}
        results.append(result._replace(record=details | result.record))
    record = {"models": compared(results)} if is_comparison else results[0].record
    if output is not None:
        with output.writing("the results") as stage:
            write_record(stage / files.SCORES_FILE, record)
            if reviews or is_comparison:
                from ..reports.review_page import write_reviews  # matplotlib is slow to import

                opening = [comparison_section(record["models"])] if is_comparison else []
                notes = _notes(protocol, sources, data_options.data)
                write_reviews(stage, reviews, opening=opening, notes=notes).rename(
                    stage / report_path(output.path).name
                )
    return Scores(json.loads(record_text(record)))


def report_path(folder: Path) -> Path:
    """Return the path of the HTML report, chosen so that it does not replace an analysis's or a study's report."""
    has_report = (folder / files.METRICS_FILE).exists() or (folder / files.SUMMARY_CSV_FILE).exists()
    return folder / (files.SECOND_REPORT_FILE if has_report else files.REPORT_FILE)


def _provenance(source: ModelSource) -> Provenance | None:
    return None if isinstance(source, nn.Module) else Provenance.find(source_name(source))


def _notes(protocol: str | None, sources: Sequence[ModelSource], data: str) -> list[tuple[str, str]]:
    """Say what was scored. A protocol gives no reviews, which would say how each model was trained."""
    if protocol is None:
        return [("Data", f"The scores are on {shown_name(data)}.")]
    notes = [(shown_name(source_name(source)), str(found)) for source in sources if (found := _provenance(source))]
    return [*notes, ("Data", f"The scores are on {shown_name(data)}, by the protocol {protocol}.")]


def _with_training(review: Review, source: ModelSource) -> Review:
    """Add the provenance and the training curves to a review, if the model's folder has them."""
    review.provenance = _provenance(source)
    state_file = Path(source_name(source), files.TRAINER_STATE_FILE).expanduser()
    if not isinstance(source, nn.Module) and is_local_path(str(state_file)):
        review.curves = Curves.of(read_json(state_file)["log_history"], review.score)
    return review


def _score(
    protocol: str | None, source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions
) -> Scored:
    if protocol is not None:
        return PROTOCOLS[protocol](source, data, masks, options)
    task, model, processor = open_task_model(source, options)
    return task.evaluate(model, processor, data, masks, options)
