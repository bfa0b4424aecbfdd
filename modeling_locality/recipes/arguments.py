"""A recipe's `TrainingArguments`."""

import torch
from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from ..core.devices import choose_device, has_fast_bf16
from ..core.errors import UserError, blaming_input
from .keys import TRAINER_DEFAULTS
from .recipe import Recipe

_AT_LEAST = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), 1),
    **dict.fromkeys(("learning_rate", "weight_decay", "dataloader_num_workers", "seed", "num_train_epochs"), 0),
}


def training_arguments(recipe: Recipe) -> TrainingArguments:
    for name, least in _AT_LEAST.items():
        if recipe[name] < least:
            raise UserError(f"`{name}` must be at least {least}; got {recipe[name]}.")
    values = TRAINER_DEFAULTS | recipe.given(TrainingArguments)
    if recipe["streaming"]:
        if recipe["max_steps"] <= 0:
            raise UserError("A stream has no epochs. Give `--max_steps`.")
        for kind in ("eval", "save"):
            if values[f"{kind}_strategy"] == "epoch":
                values |= {f"{kind}_strategy": "steps", f"{kind}_steps": values.get(f"{kind}_steps", 0.1)}
    elif recipe["max_steps"] <= 0 and not recipe["num_train_epochs"]:
        raise UserError("There is nothing to train: give `num_train_epochs` or `max_steps` above 0.")
    device = torch.device("cpu") if recipe["use_cpu"] else choose_device()
    # Without `use_cpu`, processes launched on a CPU would each believe that they are alone.
    values |= {"use_cpu": device.type == "cpu", "remove_unused_columns": False}
    values.setdefault("dataloader_pin_memory", device.type == "cuda")
    if isinstance(recipe["bf16"], str):
        if recipe["bf16"] != "auto":
            raise UserError(f"`bf16` must be true, false or auto; got {recipe['bf16']!r}.")
        values["bf16"] = has_fast_bf16(device) and not recipe["fp16"]
    with blaming_input("Invalid training arguments", ValueError, ImportError, TypeError):
        arguments = TrainingArguments(**values)
        get_reporting_integration_callbacks(arguments.report_to)
    return arguments
