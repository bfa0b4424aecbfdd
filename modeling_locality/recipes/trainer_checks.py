"""Refusing, before the first step, the fields of `TrainingArguments` that would fail later or silently do nothing."""

import multiprocessing
import os

import torch
from accelerate.utils import DynamoBackend
from torch import nn
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks
from transformers.utils.logging import get_log_levels_dict

from ..core.errors import UserError, blaming_input
from ..core.storage import Json
from ..core.validation import require_choice
from ..metrics.locality_accumulator import LOWEST_HEAD_FIGURES
from .recipe import Recipe

METRIC_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")

# Each is refused only when it is switched on.
_UNSUPPORTED = {
    "auto_find_batch_size": (
        "A run's result and its resuming depend on its batch. If memory runs out, lower "
        "`per_device_train_batch_size` and raise `gradient_accumulation_steps`."
    ),
    "use_liger_kernel": "Its kernels are for language models.",
    "neftune_noise_alpha": "It adds noise to the embeddings of text.",
    "parallelism_config": "Give `accelerate launch` a file from configs/accelerate.",
}
_LOG_LEVELS = ("passive", *get_log_levels_dict())
_LOCALITY_SCORES = (*LOWEST_HEAD_FIGURES, "mean_mad", "mean_entropy", "max_outlier_fraction")
_COUNTS = ("samples", "runtime", "samples_per_second", "steps_per_second")


def require_supported(values: Json) -> None:
    for name, reason in _UNSUPPORTED.items():
        if values.get(name):
            raise UserError(f"`{name}` is not supported. {reason}")
    if values.get("max_steps") == 0:
        raise UserError("`max_steps` must be at least 1, or -1 to follow `num_train_epochs`; got 0.")
    choices = {
        "train_sampling_strategy": ("random", "sequential"),
        "log_level": _LOG_LEVELS,
        "log_level_replica": _LOG_LEVELS,
        "torch_compile_backend": [backend.value.lower() for backend in DynamoBackend],
        "torch_compile_mode": ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        "dataloader_multiprocessing_context": multiprocessing.get_all_start_methods(),
    }
    for name in choices:
        if values.get(name) is not None:
            require_choice(name, values[name].lower() if name.endswith("backend") else values[name], choices[name])


def require_workable(args: TrainingArguments, recipe: Recipe) -> None:
    _require_loggers(args)
    _require_metric(args, recipe)
    _require_scheduler(args)
    has_own_state = recipe["max_minutes"] or recipe.values.get("head_first_steps")
    if has_own_state and args.restore_callback_states_from_checkpoint:
        raise UserError("This run restores its own state. Leave out `restore_callback_states_from_checkpoint`.")
    is_sharded = args.fsdp or args.deepspeed or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    if is_sharded and recipe["trainable"] == "lora":
        raise UserError("`trainable: lora` needs the whole model on each process. Use DDP.")
    if args.fsdp and args.world_size == 1:
        raise UserError("`fsdp` needs several processes. Start them with `accelerate launch`.")


def _require_loggers(args: TrainingArguments) -> None:
    with blaming_input("Invalid `report_to`", ValueError):
        get_reporting_integration_callbacks(args.report_to)
    for name in args.report_to:
        if name not in get_available_reporting_integrations():
            raise UserError(f"`report_to` names {name}, which is not installed or is switched off. Install it first.")


def _require_metric(args: TrainingArguments, recipe: Recipe) -> None:
    if args.metric_for_best_model is None:
        return
    task, name = recipe.task, args.metric_for_best_model.removeprefix("eval_")
    scores = [*task.card.scores, *task.other_scores, *(_LOCALITY_SCORES if recipe["locality_images"] else ())]
    if name not in (*scores, *_COUNTS):
        raise UserError(f"`metric_for_best_model` must be one of {', '.join(scores)}; got {name!r}.")
    follows_metric = args.load_best_model_at_end or args.save_strategy == "best"
    if args.eval_strategy == "no" and (follows_metric or args.lr_scheduler_type in METRIC_SCHEDULERS):
        raise UserError("This run follows a score, so it needs evaluations. Give `--eval_steps`.")


def _require_scheduler(args: TrainingArguments) -> None:
    """Build one and take a step, since a missing argument may show only then."""
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    context = f"`lr_scheduler_type: {args.lr_scheduler_type.value}` cannot use these `lr_scheduler_kwargs`"
    with blaming_input(context, ValueError, TypeError, AttributeError, ZeroDivisionError):
        scheduler = get_scheduler(args.lr_scheduler_type, optimizer, 0, 100, args.lr_scheduler_kwargs)
        optimizer.step()
        scheduler.step(*[0.0] * (args.lr_scheduler_type in METRIC_SCHEDULERS))


def require_optimizer(args: TrainingArguments, model: nn.Module) -> None:
    """Most values of `optim` need another package, or `optim_args`."""
    with blaming_input(f"Cannot use `optim: {args.optim.value}`", ImportError, ValueError, TypeError):
        optimizer_class, settings = Trainer.get_optimizer_cls_and_kwargs(args, model)
        if issubclass(optimizer_class, torch.optim.Optimizer) and optimizer_class.__module__.startswith("torch."):
            optimizer_class([torch.zeros(1, device=args.device)], **settings)
