"""Deciding what a run may do in its folder: start, resume, or leave a finished run alone."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..core.errors import UserError, blaming_input, some
from ..core.files import (
    CARD_FILE,
    CARD_PLOT_FILE,
    HISTORY_FILE,
    LOCK_FILE,
    RECIPE_FILE,
    REPORT_FOLDER,
    RUN_FILE,
    RUN_RESULTS_FILE,
    STAGING_FOLDER,
)
from ..core.storage import read_record, write_record, write_text
from ..recipes.files import read_recipe_file
from ..recipes.keys import AUTO_KEYS
from ..recipes.recipe import Recipe
from ..trainer.checkpoints import list_checkpoints

_OUTPUTS = (RUN_RESULTS_FILE, HISTORY_FILE, CARD_PLOT_FILE, "model*.safetensors*", "config.json", "trainer_state.json")
_ASK = "Give another `--output_dir`, or `--overwrite` to discard that run."


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.path = Path(recipe["output_dir"]).expanduser()
        self.recipe = self._as_started(recipe)

    def _as_started(self, recipe: Recipe) -> Recipe:
        """Return the recipe as the same run in this folder started: on its data version, without later `auto` keys."""
        if not all((self.path / name).is_file() for name in (RUN_FILE, RECIPE_FILE)) or not self.holds_work:
            return recipe
        if recipe["overwrite"] and (self.path / RUN_RESULTS_FILE).exists():
            return recipe
        earlier = read_recipe_file(self.path / RECIPE_FILE)
        gained = [name for name in AUTO_KEYS if recipe[name] == "auto" and name not in earlier]
        values = {name: value for name, value in recipe.values.items() if name not in gained}
        started = Recipe(values, read_record(self.path / RUN_FILE).get("data_version", 1))
        return recipe if started.differences(Recipe.of(earlier)) else started

    @contextmanager
    def locked(self) -> Iterator[None]:
        with blaming_input(f"Cannot use {self.path} as the run's folder", OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK_FILE, blocking=False)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(f"Another run is using {self.path} right now. Give another `--output_dir`.") from None
        try:
            yield
        finally:
            lock.release()

    @property
    def is_finished(self) -> bool:
        return (self.path / RUN_RESULTS_FILE).exists() and not self.recipe["overwrite"]

    @property
    def holds_work(self) -> bool:
        return (self.path / RUN_RESULTS_FILE).exists() or bool(list_checkpoints(self.path))

    @property
    def holds_only_results(self) -> bool:
        """A finished run's small result files, kept without its recipe and weights."""
        return (self.path / RUN_RESULTS_FILE).exists() and not (self.path / RECIPE_FILE).exists()

    def require_usable(self) -> None:
        """Refuse a folder that holds something else, or a different run's work. Nothing is written."""
        if not (self.path / RUN_FILE).exists():
            names = [path.name for path in self.path.iterdir()] if self.path.is_dir() else []
            harmless = (".log", ".out", ".err", ".txt", ".yaml", ".yml", CARD_FILE)
            others = (name for name in names if not name.startswith(".") and not name.endswith(harmless))
            foreign = sorted({*others, *({RECIPE_FILE} & set(names))})
            if foreign:
                raise UserError(f"{self.path} holds other files ({some(foreign, 3)}). Give an empty `--output_dir`.")
        elif self.holds_work and not self.recipe["overwrite"]:
            self._refuse(self._recipe_changes())
        model = self.recipe["model"]
        if self.recipe["overwrite"] and model and Path(model).resolve().is_relative_to(self.path.resolve()):
            raise UserError("`--overwrite` would delete the checkpoint that `model` starts from. Use another folder.")

    def require_same_conditions(self, conditions: Mapping[str, Any]) -> None:
        """The same recipe can still meet other data, or another number of processes."""
        if self.holds_work and not self.recipe["overwrite"]:
            self._refuse(self._condition_changes(conditions))

    def other_precision(self, description: Mapping[str, Any]) -> str | None:
        """The precision of the run that is about to resume, if it recorded one and that was another."""
        if not (self.path / RUN_FILE).exists() or not self._is_interrupted(description["conditions"]):
            return None
        earlier: str | None = read_record(self.path / RUN_FILE).get("precision")
        return None if earlier == description["precision"] else earlier

    def _recipe_changes(self) -> list[str]:
        return self.recipe.differences(Recipe.of(read_recipe_file(self.path / RECIPE_FILE)))

    def _condition_changes(self, conditions: Mapping[str, Any]) -> list[str]:
        earlier = read_record(self.path / RUN_FILE)["conditions"]
        return [
            f"{name}: {old} -> {conditions.get(name)}" for name, old in earlier.items() if old != conditions.get(name)
        ]

    def _is_interrupted(self, conditions: Mapping[str, Any]) -> bool:
        """Whether the folder holds this very run, unfinished. Repeating a command resumes, even with `overwrite`."""
        if (self.path / RUN_RESULTS_FILE).exists() or not self.holds_work:
            return False
        return not self._recipe_changes() and not self._condition_changes(conditions)

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise UserError(f"{self.path} holds a different run:\n  " + "\n  ".join(changes) + f"\n{_ASK}")

    def begin(self, description: Mapping[str, Any]) -> None:
        """Record the run. Only now, when everything has been checked, does `overwrite` delete anything."""
        is_ours = (self.path / RUN_FILE).exists()
        if self.recipe["overwrite"] and is_ours and not self._is_interrupted(description["conditions"]):
            for pattern in _OUTPUTS:
                for path in self.path.glob(pattern):
                    path.unlink()
            for folder in (*list_checkpoints(self.path), self.path / REPORT_FOLDER, self.path / STAGING_FOLDER):
                shutil.rmtree(folder, ignore_errors=True)
        write_record(self.path / RUN_FILE, dict(description))
        saved = Recipe({name: value for name, value in self.recipe.values.items() if name != "overwrite"})
        write_text(self.path / RECIPE_FILE, saved.to_yaml())
