"""Every recipe key, with its type, its default and the one class that owns it."""

import dataclasses
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig, TrainingArguments

from ...backbones.options import option_types
from ...core.options import Key, keys_of
from ...data.options import DataOptions
from ...tasks.registry import TASKS
from ...tasks.settings import RunOptions
from ...training.optimizers import OptimizerOptions

# A task sets these on its collator once it has loaded the data and the model. Until then they have these values.
PLACEHOLDERS = {"num_labels": 2, "image_processor": None}
# The keys that a recipe may not set, each with the reason.
WITHHELD = {
    "hub_token": "It would be saved with the run. Use `hf auth login` or the HF_TOKEN variable.",
    "remove_unused_columns": "The run's own loader picks the columns.",
    "num_labels": "The data decides it; `class_names` fixes the classes.",
    "semantic_loss_ignore_index": "Use `ignore_index`.",
    "resume_from_checkpoint": "Running the same command again resumes; `model` starts from a checkpoint's weights.",
    "save_only_model": "A run resumed without its optimizer would silently be another run.",
    "warmup_ratio": "Give `warmup_steps` a fraction, such as 0.05.",
}
# The defaults in which a run differs from the Trainer.
TRAINER_DEFAULTS: dict[str, Any] = {
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 2,
    "logging_steps": 50,
    "logging_nan_inf_filter": False,
    "per_device_eval_batch_size": 64,
}
# The Trainer's keys that also take `auto`, which chooses a value for the machine.
AUTO_KEYS: dict[str, Any] = {"bf16": bool, "tf32": bool | None, "dataloader_num_workers": int}
# The keys that do not affect the trained weights, and the prefixes of whole groups of such keys.
_BOOKKEEPING_KEYS = ("output_dir", "overwrite", "license", "check_data", "ddp_timeout")
_REPORTING_KEYS = ("push_to_hub", "report_to", "run_name", "project", "disable_tqdm")
_EVALUATION_KEYS = ("per_device_eval_batch_size", "eval_strategy", "eval_steps", "eval_delay", "eval_on_start")
_BOOKKEEPING_PREFIXES = ("hub_", "trackio_", "logging_", "log_", "save_", "dataloader_")


def affects_result(key: str, streaming: bool = False) -> bool:
    """Say whether a key affects the trained weights. The other keys may change when a run resumes."""
    if key == "dataloader_drop_last":
        return True
    if key == "dataloader_num_workers":
        return streaming  # a stream's order depends on how many workers share it
    return key not in _BOOKKEEPING_KEYS + _REPORTING_KEYS + _EVALUATION_KEYS and not key.startswith(
        _BOOKKEEPING_PREFIXES
    )


def _config_keys(task: str, model_type: str) -> dict[str, Key]:
    config_class = CONFIG_MAPPING[model_type]
    keys = {}
    for name, annotation in option_types(config_class).items():
        is_for_one_task = any(name in other.config_keys for other in TASKS.values())
        if not is_for_one_task or name in TASKS[task].config_keys:
            default = None if name == "out_indices" else getattr(config_class, name)  # that one is a property
            keys[name] = Key(PreTrainedConfig, annotation, default)
    return keys


def _trainer_keys() -> dict[str, Key]:
    keys = keys_of(TrainingArguments)
    del keys["label_smoothing_factor"]  # the collator smooths the labels instead
    for name, default in TRAINER_DEFAULTS.items():
        keys[name] = keys[name]._replace(default=default)
    for name, annotation in AUTO_KEYS.items():
        keys[name] = keys[name]._replace(annotation=annotation | str)
    return keys


def recipe_keys(task: str, model_type: str = "locality_vit") -> dict[str, Key]:
    """Return the keys that a recipe for this task and model type may set."""
    groups = [keys_of(RunOptions), keys_of(DataOptions), keys_of(OptimizerOptions)]
    groups += [keys_of(field.type) for field in dataclasses.fields(TASKS[task].options_class)]  # type: ignore[arg-type]
    groups += [_config_keys(task, model_type), _trainer_keys()]
    keys: dict[str, Key] = {}
    for group in groups:
        for name, key in group.items():
            assert name not in keys, f"`{name}` has two owners"
            if name not in WITHHELD and name not in PLACEHOLDERS:
                keys[name] = key
    return keys
