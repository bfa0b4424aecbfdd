"""Every recipe key, with its one owner, its type and its default."""

import dataclasses
import math
from typing import Any

from transformers import CONFIG_MAPPING, TrainingArguments

from ..backbones.options import option_types
from ..core.errors import UserError
from ..core.parsing import Key, keys_of
from ..core.validation import require_between, require_choice
from ..data.options import DataOptions
from ..tasks.registry import TASKS
from ..trainer.lora import require_peft
from ..trainer.optimizers import OptimizerOptions

TRAINABLE = ("all", "head", "head_and_bias", "lora")
ATTENTION = ("sdpa", "eager")


@dataclasses.dataclass(kw_only=True, frozen=True)
class RunOptions:
    """What to train, and from where.

    Attributes:
        task: `classification`, `segmentation` or `dino`.
        model_type: `locality_vit` or `locality_swin`, when training from scratch.
        model: A checkpoint to start from. It passes through `convert`.
        trainable: `all`, `head`, `head_and_bias` or `lora`.
        trainable_blocks: With `all` or `lora`, train only this many of the last blocks.
        lora_rank: The rank of LoRA's adapters.
        max_minutes: Fit the run into this time, the final scoring and saving aside.
        early_stopping_patience: Stop after this many evaluations without a better score, and keep the best checkpoint.
        progress_samples: Score only this many images while training. The finished model is scored on all.
        attn_implementation: `sdpa` or `eager`, while training. The saved model does not keep it.
        locality_images: How many evaluation images the locality metrics use; 0 turns them off.
        license: The licence for the model card. None is claimed without it.
        overwrite: Start again in a folder that holds a finished or different run.
    """

    task: str = "classification"
    model_type: str = "locality_vit"
    model: str | None = None
    trainable: str = "all"
    trainable_blocks: int | None = None
    lora_rank: int = 16
    max_minutes: float | None = None
    early_stopping_patience: int | None = None
    progress_samples: int | None = None
    attn_implementation: str = "sdpa"
    locality_images: int = 256
    license: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        require_choice("trainable", self.trainable, TRAINABLE)
        require_choice("attn_implementation", self.attn_implementation, ATTENTION)
        require_between(
            self, 1, math.inf, "trainable_blocks", "lora_rank", "early_stopping_patience", "progress_samples"
        )
        if self.max_minutes is not None and self.max_minutes <= 0:
            raise UserError(f"`max_minutes` must be above 0; got {self.max_minutes}.")
        if self.trainable == "lora":
            require_peft()
        if self.locality_images < 0:
            raise UserError(f"`locality_images` must be at least 0; got {self.locality_images}.")


_SUPPLIED_BY_THE_RUN = {"num_labels", "image_processor", "semantic_loss_ignore_index"}
WITHHELD = {
    "hub_token": "It would be saved with the run. Use `hf auth login` or the HF_TOKEN variable.",
    "remove_unused_columns": "The run's own loader picks the columns.",
    "num_labels": "The data decides it; `class_names` fixes the classes.",
    "semantic_loss_ignore_index": "Use `ignore_index`.",
    "resume_from_checkpoint": "Running the same command again resumes; `model` starts from a checkpoint's weights.",
    "save_only_model": "A run resumed without its optimizer would silently be another run.",
    "warmup_ratio": "Give `warmup_steps` a fraction, such as 0.05.",
}
# Where a run differs from the Trainer's own defaults.
TRAINER_DEFAULTS: dict[str, Any] = {
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 2,
    "logging_steps": 50,
    "logging_nan_inf_filter": False,
    "per_device_eval_batch_size": 64,
}
# The Trainer's keys that also take `auto`, for what suits the machine.
AUTO_KEYS: dict[str, Any] = {"bf16": bool, "tf32": bool | None, "dataloader_num_workers": int}
# Keys that leave the trained weights alone, and so may change when a run resumes.
_HARMLESS_PREFIXES = ("dataloader_", "logging_", "log_", "hub_", "save_", "trackio_", "ddp_timeout")
_HARMLESS = {
    *("output_dir", "overwrite", "license", "push_to_hub", "report_to", "run_name", "project", "disable_tqdm"),
    *("check_data", "per_device_eval_batch_size", "eval_strategy", "eval_steps", "eval_delay", "eval_on_start"),
}


def is_harmless(key: str, streaming: bool = False) -> bool:
    if key == "dataloader_drop_last" or (streaming and key == "dataloader_num_workers"):
        return False  # a stream's order depends on how many workers share it
    return key in _HARMLESS or key.startswith(_HARMLESS_PREFIXES)


def keys_by_owner(task: str, model_type: str = "locality_vit") -> list[dict[str, Key]]:
    config_class = CONFIG_MAPPING[model_type]
    of_other_tasks = {name for other in TASKS.values() for name in other.config_keys} - {*TASKS[task].config_keys}
    config = {
        name: Key("config", kind, getattr(config_class, name) if name != "out_indices" else None)
        for name, kind in option_types(config_class).items()
        if name not in of_other_tasks
    }
    trainer = keys_of(TrainingArguments)
    del trainer["label_smoothing_factor"]  # the collator smooths, so that it happens once
    trainer |= {name: trainer[name]._replace(default=value) for name, value in TRAINER_DEFAULTS.items()}
    trainer |= {name: trainer[name]._replace(annotation=kind | str) for name, kind in AUTO_KEYS.items()}
    owners = (RunOptions, DataOptions, OptimizerOptions, *TASKS[task].option_classes)
    groups = [*map(keys_of, owners), config, trainer]
    hidden = _SUPPLIED_BY_THE_RUN | WITHHELD.keys()
    return [{name: key for name, key in group.items() if name not in hidden} for group in groups]


def recipe_keys(task: str, model_type: str = "locality_vit") -> dict[str, Key]:
    return {name: key for group in keys_by_owner(task, model_type) for name, key in group.items()}
