"""Refusing, before the first step, the fields of `TrainingArguments` that would fail later or silently do nothing."""

import multiprocessing
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import nn
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks
from transformers.utils.logging import get_log_levels_dict

from ..core.errors import UserError, blaming_input
from ..core.validation import require_choice
from ..metrics.locality_accumulator import LOWEST_HEAD_FIGURES
from ..tasks.settings import RunOptions
from ..tasks.task import Task
from ..trainer.parallel import will_shard

METRIC_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")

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


def check_fields(fields: Mapping[str, Any]) -> None:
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


def check_arguments(args: TrainingArguments, run: RunOptions, task: Task) -> None:
    """Refuse the arguments that do not suit each other, the run or this machine."""
    _require_loggers(args)
    _require_metric(args, run, task)
    _require_scheduler(args)
    if will_shard(args) and run.trainable == "lora":
        raise UserError("`trainable: lora` needs the whole model on each process. Use DDP.")
    if args.fsdp and args.world_size == 1:
        raise UserError("`fsdp` needs several processes. Start them with `accelerate launch`.")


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
    if args.eval_strategy == "no" and (follows_metric or args.lr_scheduler_type in METRIC_SCHEDULERS):
        raise UserError("This run follows a score, so it needs evaluations. Give `--eval_steps`.")


def _require_scheduler(args: TrainingArguments) -> None:
    """Build a trial scheduler and step it once, because a missing argument may show only then."""
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    context = f"`lr_scheduler_type: {args.lr_scheduler_type.value}` cannot use these `lr_scheduler_kwargs`"
    with blaming_input(context, ValueError, TypeError, AttributeError, ZeroDivisionError):
        scheduler = get_scheduler(args.lr_scheduler_type, optimizer, 0, 100, args.lr_scheduler_kwargs)
        optimizer.step()
        if args.lr_scheduler_type in METRIC_SCHEDULERS:
            scheduler.step(0.0)
        else:
            scheduler.step()


def require_optimizer(args: TrainingArguments, model: nn.Module) -> None:
    """Build a trial optimizer, because most values of `optim` need another package or `optim_args`."""
    with blaming_input(f"Cannot use `optim: {args.optim.value}`", ImportError, ValueError, TypeError):
        optimizer_class, settings = Trainer.get_optimizer_cls_and_kwargs(args, model)
        if issubclass(optimizer_class, torch.optim.Optimizer) and optimizer_class.__module__.startswith("torch."):
            optimizer_class([torch.zeros(1, device=args.device)], **settings)
