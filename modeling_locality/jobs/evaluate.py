"""`evaluate`."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..backbones.loading import ModelSource
from ..core.files import CHECKPOINT_PREFIX, RUN_FILE, SCORES_FILE
from ..core.locations import is_local_path, resolved_name
from ..core.storage import Json, read_record, write_record
from ..core.validation import require_choice
from ..data.options import DataOptions, MaskOptions
from ..data.records import split_role
from ..protocols.options import EvaluationOptions
from ..protocols.registry import PROTOCOLS
from ..tasks.registry import open_task_model
from .options import require_known, values_of

logger = logging.getLogger(__name__)


def evaluate(
    model: ModelSource,
    data: str | os.PathLike,
    *,
    protocol: str | None = None,
    output_dir: str | os.PathLike | None = None,
    **options: Any,
) -> Json:
    """Score a model with its own head, or score its frozen features."""
    if protocol is not None:
        require_choice("protocol", protocol, PROTOCOLS)
    require_known(options, DataOptions, MaskOptions, EvaluationOptions)
    data_options = DataOptions(**values_of(DataOptions, options | {"data": data}))
    masks = MaskOptions(**values_of(MaskOptions, options))
    settings = EvaluationOptions(**values_of(EvaluationOptions, options))
    scores = _score(protocol, model, data_options, masks, settings)
    record = {"model": str(model), "data": data_options.data, "bf16": settings.bf16} | scores
    if output_dir is not None:
        write_record(Path(output_dir, SCORES_FILE), record)
    return record


def _holdout_of(model: ModelSource) -> Json | None:
    """The `data` that a run held images out of, and their `fraction`."""
    folder = Path(model.name_or_path or "-" if isinstance(model, PreTrainedModel) else str(model)).expanduser()
    run_file = (folder.parent if folder.name.startswith(CHECKPOINT_PREFIX) else folder) / RUN_FILE
    return read_record(run_file).get("holdout") if is_local_path(str(run_file)) else None


def _score(
    protocol: str | None, source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions
) -> Json:
    """A run that held images out is scored on those again, and not on the ones that it trained on."""
    holdout = None if data.eval_split or data.holdout_fraction else _holdout_of(source)
    if holdout and holdout["data"] == resolved_name(data.data):
        data, holdout = dataclasses.replace(data, holdout_fraction=holdout["fraction"]), None
    if protocol is not None:
        return PROTOCOLS[protocol](source, data, masks, options)
    task, model, processor = open_task_model(source, options.device)
    scores = task.evaluate(model, processor, data, masks, options)
    if holdout and split_role(scores["split"]) not in ("validation", "test"):
        logger.warning(
            f"The model trained on {holdout['data']}. If this is a copy of that data, the score includes its training "
            f"images: give `--holdout_fraction {holdout['fraction']}` to score only the ones that it held out."
        )
    return scores
