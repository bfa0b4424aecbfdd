"""A recipe's `TrainingArguments`."""

import os

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_tf32_available

from ..core.devices import choose_device, has_fast_bf16, usable_cores
from ..core.errors import UserError, blaming_input
from ..core.storage import Json
from ..trainer.time_budget import NO_STEP_LIMIT
from .keys import AUTO_KEYS, TRAINER_DEFAULTS
from .recipe import Recipe
from .trainer_checks import METRIC_SCHEDULERS, require_supported, require_workable

_AT_LEAST = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), 1),
    **dict.fromkeys(("learning_rate", "weight_decay", "dataloader_num_workers", "seed", "num_train_epochs"), 0),
}
_MAX_AUTO_WORKERS = 8


def precision_name(args: TrainingArguments) -> str:
    return "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"


def _automatic_values(recipe: Recipe, device: torch.device) -> Json:
    """Return what suits this machine, for each key that is `auto`."""
    cores_per_process = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    suited = {
        "bf16": has_fast_bf16(device) and not recipe["fp16"],
        "tf32": True if device.type == "cuda" and is_torch_tf32_available() else None,
        # On a CPU the workers would only take cores from the model.
        "dataloader_num_workers": 0 if device.type == "cpu" else min(_MAX_AUTO_WORKERS, max(cores_per_process - 1, 0)),
    }
    for name in AUTO_KEYS:
        if isinstance(recipe[name], str) and recipe[name] != "auto":
            kind = "a whole number" if AUTO_KEYS[name] is int else "true, false"
            raise UserError(f"`{name}` must be {kind} or auto; got {recipe[name]!r}.")
    values: Json = {name: suited[name] for name in AUTO_KEYS if recipe[name] == "auto"}
    if values.get("dataloader_num_workers") and "dataloader_persistent_workers" not in recipe.values:
        values["dataloader_persistent_workers"] = True
    return values


def training_arguments(recipe: Recipe) -> TrainingArguments:
    device = torch.device("cpu") if recipe["use_cpu"] else choose_device()
    values = TRAINER_DEFAULTS | recipe.given(TrainingArguments) | _automatic_values(recipe, device)
    require_supported(values)
    for name, least in _AT_LEAST.items():
        if values.get(name, least) < least:
            raise UserError(f"`{name}` must be at least {least}; got {values[name]}.")
    if recipe["max_minutes"] and recipe["max_steps"] < 0:
        values["max_steps"] = NO_STEP_LIMIT
    if recipe["early_stopping_patience"]:
        values["load_best_model_at_end"] = True
        if values["eval_strategy"] == "no":
            values |= {"eval_strategy": "steps", "eval_steps": 0.1}
        values |= {"save_strategy": values["eval_strategy"], "save_steps": values.get("eval_steps") or 500}
    if recipe["streaming"]:
        if values.get("max_steps", -1) <= 0:
            raise UserError("A stream has no epochs. Give `--max_steps` or `--max_minutes`.")
        for kind in ("eval", "save"):
            if values[f"{kind}_strategy"] == "epoch":
                values |= {f"{kind}_strategy": "steps", f"{kind}_steps": values.get(f"{kind}_steps", 0.1)}
    elif values.get("max_steps", -1) <= 0 and not recipe["num_train_epochs"]:
        raise UserError("There is nothing to train: give `num_train_epochs` or `max_steps` above 0.")
    # Without `use_cpu`, processes launched on a CPU would each believe that they are alone.
    values |= {"use_cpu": device.type == "cpu", "remove_unused_columns": False}
    values.setdefault("dataloader_pin_memory", device.type == "cuda")
    values["report_to"] = values.get("report_to") or "none"
    _follow_a_score(values, recipe)
    with blaming_input("Invalid training arguments", ValueError, ImportError, TypeError, OSError):
        arguments = TrainingArguments(**values)
    require_workable(arguments, recipe)
    return arguments


def _follow_a_score(values: Json, recipe: Recipe) -> None:
    """Fill in what keeping the best checkpoint, or a scheduler that watches a score, needs."""
    keeps_best, watches = values.get("load_best_model_at_end"), values.get("lr_scheduler_type") in METRIC_SCHEDULERS
    if not (keeps_best or watches or values["save_strategy"] == "best"):
        return
    # A run of format version 1 has been comparing losses, and resumes so.
    default = recipe.task.main_score if recipe.data_version > 1 else "loss"
    metric = values["metric_for_best_model"] = values.get("metric_for_best_model") or default
    if values.get("greater_is_better") is None:
        values["greater_is_better"] = not metric.endswith("loss")
    if watches and not isinstance(values.get("lr_scheduler_kwargs"), str):
        mode = "max" if values["greater_is_better"] else "min"
        values["lr_scheduler_kwargs"] = {"mode": mode} | (values.get("lr_scheduler_kwargs") or {})
    for given, other in (("eval", "save"), ("save", "eval")):
        if keeps_best and values.get(f"{given}_steps") and f"{other}_strategy" not in recipe.values:
            values |= {f"{other}_strategy": values[f"{given}_strategy"], f"{other}_steps": values[f"{given}_steps"]}
