"""A recipe: one flat mapping of checked values, handed out to the owners of its keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import TrainingArguments

from ..data.options import DataOptions
from ..errors import UserError, as_user_error, suggest
from ..inference.devices import choose_device, has_fast_bf16
from ..models import MODEL_TYPES
from .keys import TASK_OWNERS, TRAINER_DEFAULTS, WITHHELD, Key, RunOptions, is_harmless, recipe_keys
from .recipe_files import RECIPE_VERSION, locate, read_recipe_file
from .values import coerce

_AT_LEAST = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), 1),
    **dict.fromkeys(("learning_rate", "weight_decay", "dataloader_num_workers", "seed", "num_train_epochs"), 0),
}


@dataclass(frozen=True)
class Recipe:
    """`values` holds only the keys that were set."""

    values: dict[str, Any]

    @classmethod
    def load(cls, name: str, overrides: Mapping[str, Any] | None = None) -> "Recipe":
        """`name` is a YAML path or a shipped name. The run goes to `runs/NAME` unless `output_dir` is set."""
        path, short_name = locate(name)
        return cls.of({"output_dir": f"runs/{short_name}"} | read_recipe_file(path) | dict(overrides or {}))

    @classmethod
    def of(cls, written: Mapping[str, Any]) -> "Recipe":
        task = str(written.get("task", RunOptions.task))
        if task not in TASK_OWNERS:
            raise UserError(f"`task` must be one of {', '.join(TASK_OWNERS)}; got {task!r}.")
        model_type = str(written.get("model_type", RunOptions.model_type))
        if model_type not in MODEL_TYPES:
            raise UserError(f"`model_type` must be one of {', '.join(MODEL_TYPES)}; got {model_type!r}.")
        keys = recipe_keys(task, model_type)
        for name in written:
            if name not in keys:
                raise UserError(_unknown_key(name, task, keys))
        return cls({name: coerce(name, value, keys[name].type) for name, value in written.items()})

    @property
    def keys(self) -> dict[str, Key]:
        return recipe_keys(*(self.values.get(name, getattr(RunOptions, name)) for name in ("task", "model_type")))

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, self.keys[name].default)

    def given(self, owner: Any) -> dict[str, Any]:
        """The keys of one owner that were set."""
        return {name: value for name, value in self.values.items() if self.keys[name].owner == owner}

    def data_options(self) -> DataOptions:
        if not self["data"]:
            raise UserError("This recipe names no data. Give `--data` a Hub id, a folder or a zip.")
        return DataOptions(**self.given(DataOptions))

    def training_arguments(self) -> TrainingArguments:
        for name, least in _AT_LEAST.items():
            if self[name] < least:
                raise UserError(f"`{name}` must be at least {least}; got {self[name]}.")
        values = TRAINER_DEFAULTS | self.given(TrainingArguments)
        if self["streaming"]:
            if self["max_steps"] <= 0:
                raise UserError("A stream has no epochs. Give `--max_steps`.")
            for kind in ("eval", "save"):
                if values[f"{kind}_strategy"] == "epoch":
                    values |= {f"{kind}_strategy": "steps", f"{kind}_steps": values.get(f"{kind}_steps", 0.1)}
        elif self["max_steps"] <= 0 and not self["num_train_epochs"]:
            raise UserError("There is nothing to train: give `num_train_epochs` or `max_steps` above 0.")
        device = torch.device("cpu") if self["use_cpu"] else choose_device()
        # Without `use_cpu`, processes launched on a CPU would each believe that they are alone.
        values |= {"use_cpu": device.type == "cpu", "remove_unused_columns": False}
        values.setdefault("dataloader_pin_memory", device.type == "cuda")
        if isinstance(bf16 := self["bf16"], str):
            if bf16 != "auto":
                raise UserError(f"`bf16` must be true, false or auto; got {bf16!r}.")
            values["bf16"] = has_fast_bf16(device) and not self["fp16"]
        with as_user_error("Invalid training arguments", ImportError, TypeError):
            return TrainingArguments(**values)

    def to_yaml(self) -> str:
        return yaml.safe_dump({"recipe_version": RECIPE_VERSION} | self.values, sort_keys=False, allow_unicode=True)

    def public_values(self) -> dict[str, Any]:
        """What decides the result, without local paths."""
        kept = {name: value for name, value in self.values.items() if not is_harmless(name)}
        return {"recipe_version": RECIPE_VERSION} | {name: _without_paths(name, value) for name, value in kept.items()}

    def differences(self, earlier: "Recipe") -> list[str]:
        """The keys that decide the result and differ, as `key: old -> new`."""
        if self["task"] != earlier["task"]:
            return [f"task: {earlier['task']} -> {self['task']}"]
        changes = []
        for name in dict.fromkeys([*earlier.values, *self.values]):
            old, new = (recipe[name] if name in recipe.keys else None for recipe in (earlier, self))
            if not is_harmless(name, self["streaming"]) and _comparable(name, old) != _comparable(name, new):
                changes.append(f"{name}: {old} -> {new}")
        return changes


_PATH_KEYS = ("data", "model", "color_map", "class_names", "deepspeed", "fsdp_config", "accelerator_config")


def is_local_path(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 4096 and Path(value).expanduser().exists()


def _without_paths(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(name, item) for key, item in value.items()}
    paths = value if isinstance(value, list) and len(value) == 1 else [value]
    return "LOCAL_PATH" if name in _PATH_KEYS and is_local_path(paths[0]) else value


def _comparable(name: str, value: Any) -> Any:
    if name in _PATH_KEYS and is_local_path(value):
        return Path(value).expanduser().resolve()
    return list(value) if isinstance(value, tuple) else getattr(value, "value", value)


def _unknown_key(name: str, task: str, keys: Mapping[str, Key]) -> str:
    if name in ("recipe", "seeds", "grid", "conditions"):
        return f"`{name}` belongs in a study, which `locality study` runs."
    if name in WITHHELD:
        return f"`{name}` cannot be set in a recipe. {WITHHELD[name]}"
    if others := [other for other in TASK_OWNERS if name in recipe_keys(other)]:
        return f"`{name}` applies to {' and '.join(others)}, not to {task}.{suggest(name, keys)}"
    if types := [other for other in MODEL_TYPES if name in recipe_keys(task, other)]:
        return f"`{name}` applies only with `model_type: {types[0]}`."
    return f"Unknown key `{name}`.{suggest(name, keys)}"
