"""A recipe: one flat mapping of checked values, handed out to the owners of its keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ..backbones.spec import ModelSpec
from ..core.errors import UserError, suggest
from ..core.locations import is_local_path
from ..core.parsing import coerce
from ..core.validation import require_choice
from ..data.options import DATA_VERSION, DataOptions
from ..models import MODEL_TYPES
from ..tasks.registry import TASKS
from ..tasks.task import Task
from ..trainer.optimizers import OptimizerOptions
from .files import RECIPE_VERSION, locate, read_recipe_file
from .keys import WITHHELD, Key, RunOptions, is_harmless, keys_of, recipe_keys
from .layers import overridden


@dataclass(frozen=True)
class Recipe:
    """`values` holds only the keys that were set."""

    values: dict[str, Any]
    data_version: int = DATA_VERSION

    @classmethod
    def load(cls, name: str, overrides: Mapping[str, Any] | None = None) -> "Recipe":
        """`name` is a YAML path or a shipped name. The run goes to `runs/NAME` unless `output_dir` is set."""
        path, short_name = locate(name)
        return cls.of({"output_dir": f"runs/{short_name}"} | overridden(read_recipe_file(path), overrides or {}))

    @classmethod
    def of(cls, written: Mapping[str, Any]) -> "Recipe":
        task = str(written.get("task", RunOptions.task))
        require_choice("task", task, TASKS)
        model_type = str(written.get("model_type", RunOptions.model_type))
        require_choice("model_type", model_type, MODEL_TYPES)
        keys = recipe_keys(task, model_type)
        for name in written:
            if name not in keys:
                raise UserError(_unknown_key(name, task, keys))
        return cls({name: coerce(name, value, keys[name].annotation) for name, value in written.items()})

    @cached_property
    def keys(self) -> dict[str, Key]:
        return recipe_keys(*(self.values.get(name, getattr(RunOptions, name)) for name in ("task", "model_type")))

    @property
    def task(self) -> Task:
        return TASKS[self["task"]]

    @property
    def output_dir(self) -> Path:
        return Path(self["output_dir"]).expanduser()

    @property
    def overwrite(self) -> bool:
        return self["overwrite"]

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, self.keys[name].default)

    def given(self, owner: type | str) -> dict[str, Any]:
        """The keys of one owner that were set."""
        return {name: value for name, value in self.values.items() if self.keys[name].owner == owner}

    def check(self) -> None:
        """Refuse bad values before the data, which can take minutes, is read."""
        supplied = {"num_labels": 2, "image_processor": None}
        for owner in (RunOptions, OptimizerOptions, *self.task.option_classes):
            needed = {name: supplied[name] for name in keys_of(owner) if name in supplied}
            owner(**needed, **self.given(owner))
        self.data_options()
        if self["model"] == "" or (self["model"] is None and self["trainable"] != "all"):
            raise UserError("This recipe starts from a trained checkpoint. Give `--model` a Hub id or a folder.")
        if self["model"] is None:
            ModelSpec(model_type=self["model_type"], fields=self.given("config"), tensors={}).make_config()

    def data_options(self) -> DataOptions:
        if not self["data"]:
            raise UserError("This recipe names no data. Give `--data` a Hub id, a folder or a zip.")
        return DataOptions(**self.given(DataOptions), data_version=self.data_version)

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


def _without_paths(name: str, value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_paths(name, item) for key, item in value.items()}
    paths = value if isinstance(value, list) and len(value) == 1 else [value]
    return "LOCAL_PATH" if name in _PATH_KEYS and is_local_path(paths[0]) else value


def _comparable(name: str, value: object) -> object:
    if name in _PATH_KEYS and is_local_path(value):
        return Path(str(value)).expanduser().resolve()
    return list(value) if isinstance(value, tuple) else getattr(value, "value", value)


def _unknown_key(name: str, task: str, keys: Mapping[str, Key]) -> str:
    if name in ("recipe", "seeds", "grid", "conditions"):
        return f"`{name}` belongs in a study, which `locality study` runs."
    if name in WITHHELD:
        return f"`{name}` cannot be set in a recipe. {WITHHELD[name]}"
    others = [other for other in TASKS if name in recipe_keys(other)]
    if others:
        return f"`{name}` applies to {' and '.join(others)}, not to {task}.{suggest(name, keys)}"
    types = [other for other in MODEL_TYPES if name in recipe_keys(task, other)]
    if types:
        return f"`{name}` applies only with `model_type: {types[0]}`."
    return f"Unknown key `{name}`.{suggest(name, keys)}"
