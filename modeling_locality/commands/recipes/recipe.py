"""A recipe: one flat mapping of keys, which is stored with a run and parsed into its `Settings`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml
from transformers import PreTrainedConfig, TrainingArguments

from ...backbones.spec import ModelSpec
from ...core.errors import UserError, suggest
from ...core.locations import is_local_path
from ...core.options import Key, coerce, keys_of, require_choice
from ...data.options import DataOptions
from ...models import MODEL_TYPES
from ...tasks.registry import TASKS
from ...tasks.settings import RunOptions, Settings
from ...tasks.task import Task
from ...training.optimizers import OptimizerOptions
from .files import RECIPE_VERSION, locate, overridden, read_recipe_file
from .keys import PLACEHOLDERS, WITHHELD, affects_result, recipe_keys

T = TypeVar("T")

DATA_KEYS = ("data", "unlabeled_data")
_PATH_KEYS = (
    *DATA_KEYS,
    "model",
    "color_map",
    "class_names",
    "deepspeed",
    "fsdp_config",
    "accelerator_config",
)


@dataclass(frozen=True)
class Recipe:
    """The keys that a recipe, its parents and the flags have set, each with a value of its type."""

    values: dict[str, Any]
    name: str | None = None  # of its file, for reports

    @classmethod
    def load(cls, name: str, overrides: Mapping[str, Any] | None = None) -> "Recipe":
        """Read a YAML file or a shipped recipe. The run goes to `runs/NAME` unless `output_dir` is set."""
        path, short_name = locate(name)
        written = overridden(read_recipe_file(path), overrides or {})
        return cls.of({"output_dir": f"runs/{short_name}"} | written, short_name)

    @classmethod
    def of(cls, written: Mapping[str, Any], short_name: str | None = None) -> "Recipe":
        """Make a recipe from keys whose values may still be text."""
        task = str(written.get("task", RunOptions.task))
        require_choice("task", task, TASKS)
        model_type = str(written.get("model_type", RunOptions.model_type))
        require_choice("model_type", model_type, MODEL_TYPES)
        keys = recipe_keys(task, model_type)
        for name in written:
            if name not in keys:
                raise UserError(_unknown_key(name, task, keys))
        return cls({name: coerce(name, value, keys[name].annotation) for name, value in written.items()}, short_name)

    @cached_property
    def _keys(self) -> dict[str, Key]:
        task = self.values.get("task", RunOptions.task)
        return recipe_keys(task, self.values.get("model_type", RunOptions.model_type))

    def value(self, name: str) -> Any:
        """Return a key's value or its default, or None for a key that this recipe cannot have."""
        return self.values.get(name, self._keys[name].default if name in self._keys else None)

    @property
    def task(self) -> Task:
        return TASKS[self.value("task")]

    @property
    def output_dir(self) -> Path:
        return Path(self.value("output_dir")).expanduser()

    @property
    def overwrite(self) -> bool:
        return self.value("overwrite")

    def parse(self) -> Settings:
        """Return the typed settings. This refuses bad values before the data, which can take minutes, is read."""
        run = self._build(RunOptions)
        optimizer = self._build(OptimizerOptions)
        options_class = self.task.options_class
        task_options = {field.name: self._build(field.type) for field in fields(options_class)}  # type: ignore
        if not self.value("data"):
            raise UserError("This recipe names no data. Give `--data` a Hub id, a folder or a zip.")
        data = self._build(DataOptions)
        if run.model == "" or (run.model is None and run.trainable != "all"):
            raise UserError("This recipe starts from a trained checkpoint. Give `--model` a Hub id or a folder.")
        config = self._values_of(PreTrainedConfig)
        if run.model is None:
            ModelSpec(model_type=run.model_type, fields=config, tensors={}).make_config()  # only to check it
        return Settings(
            run=run,
            data=data,
            optimizer=optimizer,
            task=options_class(**task_options),
            config=config,
            training=self._values_of(TrainingArguments),
            default_metric=self.task.main_score,
        )

    def _values_of(self, owner: type) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if self._keys[name].owner is owner}

    def _build(self, owner: type[T]) -> T:
        placeholders = {name: value for name, value in PLACEHOLDERS.items() if name in keys_of(owner)}
        return owner(**placeholders, **self._values_of(owner))

    def to_yaml(self) -> str:
        """Return the text of a run's `recipe.yaml`. It leaves out `overwrite`, so that running it deletes nothing."""
        stored = {"recipe_version": RECIPE_VERSION} | self.values
        stored.pop("overwrite", None)
        return yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)

    def public_values(self) -> dict[str, Any]:
        """Return the keys that affect the result, with local paths hidden, for the model card."""
        public: dict[str, Any] = {"recipe_version": RECIPE_VERSION}
        for name, value in self.values.items():
            if affects_result(name):
                public[name] = _hide_paths(value) if name in _PATH_KEYS else value
        return public

    def differences(self, earlier: "Recipe", ignored: Collection[str] = ()) -> list[str]:
        """Return the keys that affect the result and differ, each as `key: old -> new`."""
        names = list(earlier.values | self.values) if self.task is earlier.task else ["task"]
        changes = []
        for name in names:
            if name in ignored:
                continue
            old = earlier.value(name)
            new = self.value(name)
            if affects_result(name, self.value("streaming")) and _comparable(name, old) != _comparable(name, new):
                changes.append(f"{name}: {old} -> {new}")
        return changes


def _hide_paths(value: object) -> object:
    if isinstance(value, dict):
        return {key: _hide_paths(item) for key, item in value.items()}
    is_list_of_one_path = isinstance(value, list) and len(value) == 1 and is_local_path(value[0])
    return "LOCAL_PATH" if is_local_path(value) or is_list_of_one_path else value


def _comparable(name: str, value: object) -> object:
    """Return a value in one spelling: a path resolved, a tuple as a list, and an enum as its text."""
    if name in _PATH_KEYS and is_local_path(value):
        return Path(str(value)).expanduser().resolve()
    if isinstance(value, tuple):
        return list(value)
    return getattr(value, "value", value)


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
