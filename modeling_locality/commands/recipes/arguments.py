"""Builds a run's `TrainingArguments`, and refuses the fields that would fail later or silently do nothing."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import nn
from transformers import IntervalStrategy, Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks
from transformers.utils import is_torch_tf32_available
from transformers.utils.logging import get_log_levels_dict

from ...core.devices import choose_device, has_fast_bf16, usable_cores
from ...core.errors import UserError, blaming_input
from ...core.options import require_choice
from ...metrics.locality_accumulator import LOWEST_HEAD_FIGURES
from ...tasks.settings import RunOptions, Settings
from ...tasks.task import Task
from ...training.parallel import will_shard
from ...training.time_budget import NO_STEP_LIMIT
from .keys import AUTO_KEYS, TRAINER_DEFAULTS

logger = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 8
_METRIC_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")
# The fields that must stay switched off, each with the reason.
_UNSUPPORTED = {
    "auto_find_batch_size": (
        "A run's result depends on its batch size, which must also stay the same for it to resume. If memory runs out, "
        "lower `per_device_train_batch_size` and raise `gradient_accumulation_steps`."
    ),
    "use_liger_kernel": "Its kernels are for language models.",
    "neftune_noise_alpha": "It adds noise to the embeddings of text.",
    "parallelism_config": "Give `accelerate launch` a file from configs/accelerate.",
}
_MINIMUMS = {
    0: ("learning_rate", "weight_decay", "dataloader_num_workers", "seed", "num_train_epochs"),
    1: ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
}
_LOG_LEVELS = ("passive", *get_log_levels_dict())
_LOCALITY_SCORES = (*LOWEST_HEAD_FIGURES, "mean_mad", "mean_entropy", "max_outlier_fraction")
_COUNTS = ("samples", "runtime", "samples_per_second", "steps_per_second")


def training_arguments(settings: Settings, task: Task) -> TrainingArguments:
    """Return the arguments, with `auto` resolved for this machine and with all that the run's own keys imply."""
    device = torch.device("cpu") if settings.training.get("use_cpu") else choose_device()
    fields = TRAINER_DEFAULTS | resolve_auto(settings.training, device)
    _check_fields(fields)
    if settings.run.early_stopping_patience:
        fields["load_best_model_at_end"] = True
        if fields["eval_strategy"] == "no":
            fields |= {"eval_strategy": "steps", "eval_steps": 0.1}
        fields |= {"save_strategy": fields["eval_strategy"], "save_steps": fields.get("eval_steps") or 500}
    _set_length(fields, settings)
    _set_best_metric(fields, settings)
    fields["use_cpu"] = device.type == "cpu"  # without it, each launched CPU process would believe that it is alone
    fields["remove_unused_columns"] = fields["prediction_loss_only"] = False
    fields["report_to"] = fields.get("report_to") or "none"
    fields.setdefault("dataloader_pin_memory", device.type == "cuda")
    with blaming_input("Invalid training arguments", ValueError, ImportError, TypeError, OSError):
        args = TrainingArguments(**fields)
    if settings.data.holdout_fraction == 0:
        turn_scoring_off(args)
    _require_loggers(args)
    _require_metric(args, settings.run, task)
    _require_scheduler(args)
    if will_shard(args) and settings.run.trainable == "lora":
        raise UserError("`trainable: lora` needs the whole model on each process. Use DDP.")
    if args.fsdp and args.world_size == 1:
        raise UserError("`fsdp` needs several processes. Start them with `accelerate launch`.")
    return args


def turn_scoring_off(args: TrainingArguments) -> None:
    """Set the arguments for a run that holds nothing out, or refuse them if they follow a score."""
    if args.metric_for_best_model:
        raise UserError(
            "Nothing is held out, so there is no score to follow. Hold some images out, or leave out "
            "`early_stopping_patience`, `load_best_model_at_end`, `metric_for_best_model`, `save_strategy: best` "
            "and any scheduler that follows a score."
        )
    args.eval_strategy = IntervalStrategy.NO
    args.eval_on_start = False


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


def _workers_import_script(start_method: str | None) -> bool:
    """Say whether each worker would import the user's script, which trains again unless it has a guard."""
    is_users_script = hasattr(sys.modules["__main__"], "__file__") and "locality_command" not in sys.modules
    return is_users_script and (start_method or multiprocessing.get_start_method()) != "fork"


def require_main_guard(args: TrainingArguments) -> None:
    """Start one idle worker, to see whether it survives the import of the user's script.

    A real worker that died there would leave this process waiting for ever to send it the data set.
    """
    if not args.dataloader_num_workers or not _workers_import_script(args.dataloader_multiprocessing_context):
        return
    context: Any = multiprocessing.get_context(args.dataloader_multiprocessing_context)
    worker = context.Process()
    worker.start()
    worker.join()
    if worker.exitcode:
        raise UserError(
            "A worker process has imported your script, which would start the training again. Put the call to "
            '`train` under `if __name__ == "__main__":`, or give `dataloader_num_workers=0`.'
        )


def _auto_workers(device: torch.device, start_method: str | None) -> int:
    if device.type == "cpu":
        return 0  # they would only take cores from the model
    if _workers_import_script(start_method):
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
    scheduler_follows_score = fields.get("lr_scheduler_type") in _METRIC_SCHEDULERS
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


def _check_fields(fields: Mapping[str, Any]) -> None:
    """Refuse the values that `TrainingArguments` itself would accept."""
    for name, reason in _UNSUPPORTED.items():
        if fields.get(name):
            raise UserError(f"`{name}` is not supported. {reason}")
    for least, names in _MINIMUMS.items():
        for name in names:
            if fields.get(name, least) < least:
                raise UserError(f"`{name}` must be at least {least}; got {fields[name]}.")
    if fields.get("max_steps") == 0:
        raise UserError("`max_steps` must be at least 1, or -1 to follow `num_train_epochs`; got 0.")
    choices = {
        "train_sampling_strategy": ("random", "sequential"),
        "log_level": _LOG_LEVELS,
        "log_level_replica": _LOG_LEVELS,
        "torch_compile_backend": [backend.value.lower() for backend in DynamoBackend],
        "torch_compile_mode": ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        "dataloader_multiprocessing_context": multiprocessing.get_all_start_methods(),
    }
    for name, allowed in choices.items():
        value = fields.get(name)
        if value is not None:
            require_choice(name, value.lower() if name == "torch_compile_backend" else value, allowed)


def _require_loggers(args: TrainingArguments) -> None:
    with blaming_input("Invalid `report_to`", ValueError):
        get_reporting_integration_callbacks(args.report_to)
    for name in args.report_to:
        if name not in get_available_reporting_integrations():
            raise UserError(f"`report_to` names {name}, which is not installed or is switched off. Install it first.")


def _require_metric(args: TrainingArguments, run: RunOptions, task: Task) -> None:
    if args.metric_for_best_model is None:
        return
    name = args.metric_for_best_model.removeprefix("eval_")
    scores = [*task.card.scores, *task.other_scores]
    if run.locality_images:
        scores += _LOCALITY_SCORES
    if name not in (*scores, *_COUNTS):
        raise UserError(f"`metric_for_best_model` must be one of {', '.join(scores)}; got {name!r}.")
    follows_metric = args.load_best_model_at_end or args.save_strategy == "best"
    if args.eval_strategy == "no" and (follows_metric or args.lr_scheduler_type in _METRIC_SCHEDULERS):
        raise UserError("This run follows a score, so it needs evaluations. Give `--eval_steps`.")


def _require_scheduler(args: TrainingArguments) -> None:
    """Build a trial scheduler and step it once, because a missing argument may show only then."""
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    context = f"`lr_scheduler_type: {args.lr_scheduler_type.value}` cannot use these `lr_scheduler_kwargs`"
    with blaming_input(context, ValueError, TypeError, AttributeError, ZeroDivisionError):
        scheduler = get_scheduler(args.lr_scheduler_type, optimizer, 0, 100, args.lr_scheduler_kwargs)
        optimizer.step()
        if args.lr_scheduler_type in _METRIC_SCHEDULERS:
            scheduler.step(0.0)
        else:
            scheduler.step()


def require_optimizer(args: TrainingArguments, model: nn.Module) -> None:
    """Build a trial optimizer, because most values of `optim` need another package or `optim_args`."""
    with blaming_input(f"Cannot use `optim: {args.optim.value}`", ImportError, ValueError, TypeError):
        optimizer_class, settings = Trainer.get_optimizer_cls_and_kwargs(args, model)
        if issubclass(optimizer_class, torch.optim.Optimizer) and optimizer_class.__module__.startswith("torch."):
            optimizer_class([torch.zeros(1, device=args.device)], **settings)


def precision_of(args: TrainingArguments) -> str:
    if args.bf16:
        return "bfloat16"
    return "float16" if args.fp16 else "float32"
