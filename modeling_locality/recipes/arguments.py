"""Building a run's `TrainingArguments` from its settings."""

import logging
import multiprocessing
import os
import sys
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_tf32_available

from ..core.devices import choose_device, has_fast_bf16, usable_cores
from ..core.errors import UserError, blaming_input
from ..tasks.settings import Settings
from ..tasks.task import Task
from ..trainer.time_budget import NO_STEP_LIMIT
from .keys import AUTO_KEYS, TRAINER_DEFAULTS
from .trainer_checks import METRIC_SCHEDULERS, check_arguments, check_fields

logger = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 8


def training_arguments(settings: Settings, task: Task) -> TrainingArguments:
    """Return the arguments, with `auto` resolved for this machine and with all that the run's own keys imply."""
    device = torch.device("cpu") if settings.training.get("use_cpu") else choose_device()
    fields = TRAINER_DEFAULTS | resolve_auto(settings.training, device)
    check_fields(fields)
    if settings.run.early_stopping_patience:
        fields["load_best_model_at_end"] = True
        if fields["eval_strategy"] == "no":
            fields |= {"eval_strategy": "steps", "eval_steps": 0.1}
        fields |= {"save_strategy": fields["eval_strategy"], "save_steps": fields.get("eval_steps") or 500}
    _set_length(fields, settings)
    _set_best_metric(fields, settings)
    fields["use_cpu"] = device.type == "cpu"  # without it, each launched CPU process would believe that it is alone
    fields["remove_unused_columns"] = False
    fields["report_to"] = fields.get("report_to") or "none"
    fields.setdefault("dataloader_pin_memory", device.type == "cuda")
    with blaming_input("Invalid training arguments", ValueError, ImportError, TypeError, OSError):
        args = TrainingArguments(**fields)
    check_arguments(args, settings.run, task)
    return args


def resolve_auto(given: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the fields with each `auto` replaced by the value that suits this machine."""
    fields = dict(given)
    for name in AUTO_KEYS:
        if isinstance(fields.get(name), str) and fields[name] != "auto":
            kind = "a whole number" if AUTO_KEYS[name] is int else "true, false"
            raise UserError(f"`{name}` must be {kind} or auto; got {fields[name]!r}.")
    if fields.get("bf16") == "auto":
        fields["bf16"] = has_fast_bf16(device) and not fields.get("fp16")
    if fields.get("tf32") == "auto":
        fields["tf32"] = True if device.type == "cuda" and is_torch_tf32_available() else None
    if fields.get("dataloader_num_workers") == "auto":
        fields["dataloader_num_workers"] = _auto_workers(device, fields.get("dataloader_multiprocessing_context"))
        if fields["dataloader_num_workers"]:
            fields.setdefault("dataloader_persistent_workers", True)
    return fields


def _auto_workers(device: torch.device, start_method: str | None) -> int:
    if device.type == "cpu":
        return 0  # they would only take cores from the model
    # A worker that is not forked imports the main script, which would train again unless it has a guard.
    is_users_script = hasattr(sys.modules["__main__"], "__file__") and "locality_command" not in sys.modules
    if is_users_script and (start_method or multiprocessing.get_start_method()) != "fork":
        logger.warning(
            "The data is loaded without workers, because here each worker would import your script again. For more "
            'speed, train under `if __name__ == "__main__":` and give `dataloader_num_workers` a number.'
        )
        return 0
    cores_per_process = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MAX_AUTO_WORKERS, max(cores_per_process - 1, 0))


def _set_length(fields: dict[str, Any], settings: Settings) -> None:
    if settings.run.max_minutes and fields.get("max_steps", -1) < 0:
        fields["max_steps"] = NO_STEP_LIMIT
    has_steps = fields.get("max_steps", -1) > 0
    if settings.data.streaming:
        if not has_steps:
            raise UserError("A stream has no epochs. Give `--max_steps` or `--max_minutes`.")
        for kind in ("eval", "save"):
            if fields[f"{kind}_strategy"] == "epoch":
                fields[f"{kind}_strategy"] = "steps"
                fields.setdefault(f"{kind}_steps", 0.1)
    elif not has_steps and fields.get("num_train_epochs") == 0:
        raise UserError("There is nothing to train: give `num_train_epochs` or `max_steps` above 0.")


def _set_best_metric(fields: dict[str, Any], settings: Settings) -> None:
    """Fill in the fields that keeping the best checkpoint needs, or a scheduler that follows a score."""
    keeps_best = fields.get("load_best_model_at_end")
    scheduler_follows_score = fields.get("lr_scheduler_type") in METRIC_SCHEDULERS
    if not (keeps_best or scheduler_follows_score or fields["save_strategy"] == "best"):
        return
    fields["metric_for_best_model"] = fields.get("metric_for_best_model") or settings.default_metric
    if fields.get("greater_is_better") is None:
        fields["greater_is_better"] = not fields["metric_for_best_model"].endswith("loss")
    if scheduler_follows_score and not isinstance(fields.get("lr_scheduler_kwargs"), str):
        mode = "max" if fields["greater_is_better"] else "min"
        fields["lr_scheduler_kwargs"] = {"mode": mode} | (fields.get("lr_scheduler_kwargs") or {})
    # The Trainer can keep the best checkpoint only if it saves and evaluates at the same steps.
    for given, other in (("eval", "save"), ("save", "eval")):
        if keeps_best and fields.get(f"{given}_steps") and f"{other}_strategy" not in settings.training:
            fields[f"{other}_strategy"] = fields[f"{given}_strategy"]
            fields[f"{other}_steps"] = fields[f"{given}_steps"]
