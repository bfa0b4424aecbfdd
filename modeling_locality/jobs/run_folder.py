"""Deciding what a run may do in its folder: start, resume, or leave a finished run alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import UserError, some
from ..core.files import (
    ANALYSIS_FILES,
    CARD_FILE,
    CARD_PLOT_FILE,
    HISTORY_FILE,
    MODEL_FILES,
    RECIPE_FILE,
    REPORT_FOLDER,
    REVIEW_FILES,
    RUN_FILE,
    RUN_RESULTS_FILE,
    TRAINER_STATE_FILE,
)
from ..core.output_folder import OutputFolder
from ..core.storage import read_record, write_text
from ..core.unrecorded_files import unrecorded_own_files
from ..recipes.files import read_recipe_file
from ..recipes.keys import AUTO_KEYS
from ..recipes.recipe import Recipe
from ..trainer.checkpoints import list_checkpoints, remove_checkpoint, require_free_checkpoints

_OUTPUTS = (RUN_RESULTS_FILE, HISTORY_FILE, CARD_PLOT_FILE, TRAINER_STATE_FILE, *MODEL_FILES)
_ASK = "Give another `--output_dir`, or `--overwrite` to discard that run."


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.output = OutputFolder(recipe["output_dir"])
        self.path = self.output.path
        self.report = OutputFolder(self.path / REPORT_FOLDER)
        self.recipe = self._as_started(recipe)

    def _as_started(self, recipe: Recipe) -> Recipe:
        """Return the recipe as the same run in this folder started: on its data version, without keys gained since."""
        if not self._holds_run or not (self.path / RECIPE_FILE).is_file() or not self.holds_work:
            return recipe
        if recipe["overwrite"] and (self.path / RUN_RESULTS_FILE).exists():
            return recipe
        earlier = read_recipe_file(self.path / RECIPE_FILE)
        gained = [name for name in AUTO_KEYS if recipe[name] == "auto" and name not in earlier]
        values = {name: value for name, value in recipe.values.items() if name not in gained}
        data_version = read_record(self.path / RUN_FILE).get("data_version", 1)
        # `cifar100/fast` of format version 1 had the plain start, and mean pooling.
        if data_version == 1 and values.pop("mimetic_init", False) and "pooling" in earlier:
            values.setdefault("pooling", earlier["pooling"])
        started = Recipe(values, data_version)
        return recipe if started.differences(Recipe.of(earlier)) else started

    @property
    def _holds_run(self) -> bool:
        return RUN_FILE in unrecorded_own_files(self.path)  # by its contents, so that an edited one counts

    @property
    def is_finished(self) -> bool:
        return self.output.owns(RUN_RESULTS_FILE) and not self.recipe["overwrite"]

    @property
    def holds_work(self) -> bool:
        return (self.path / RUN_RESULTS_FILE).exists() or bool(list_checkpoints(self.path))

    @property
    def holds_only_results(self) -> bool:
        """A finished run's small result files, kept without its recipe and weights."""
        return self.output.owns(RUN_RESULTS_FILE) and not (self.path / RECIPE_FILE).exists()

    def require_usable(self) -> None:
        """Refuse a folder that holds something else, or a different run's work. Nothing is written."""
        if not self._holds_run:
            names = [path.name for path in self.path.iterdir()] if self.path.is_dir() else []
            harmless = (".log", ".out", ".err", ".txt", ".yaml", ".yml", CARD_FILE)
            others = (name for name in names if not name.startswith(".") and not name.endswith(harmless))
            foreign = sorted({*others, *({RECIPE_FILE} & set(names))})
            if foreign:
                raise UserError(f"{self.path} holds other files ({some(foreign, 3)}). Give an empty `--output_dir`.")
        elif self.holds_work and not self.recipe["overwrite"]:
            self._refuse(self._recipe_changes())
        if not self.is_finished:
            self._require_free()
        model = self.recipe["model"]
        if self.recipe["overwrite"] and model and Path(model).resolve().is_relative_to(self.path.resolve()):
            raise UserError("`--overwrite` would delete the checkpoint that `model` starts from. Use another folder.")

    def _require_free(self) -> None:
        self.output.require_free(RUN_FILE, *_OUTPUTS)
        require_free_checkpoints(self.output)
        self.report.require_free(*ANALYSIS_FILES, *REVIEW_FILES)
        if not self._keeps_recipe:
            self.output.require_free(RECIPE_FILE)

    @property
    def _keeps_recipe(self) -> bool:
        """Whether the user has edited `recipe.yaml`, and it describes this run."""
        is_edited = (self.path / RECIPE_FILE).is_file() and not self.output.owns(RECIPE_FILE)
        return is_edited and self.output.wrote(RECIPE_FILE) and not self._recipe_changes()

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
        if self.recipe["overwrite"] and not self._is_interrupted(description["conditions"]):
            self.output.remove(*_OUTPUTS)
            for checkpoint in list_checkpoints(self.path):
                remove_checkpoint(self.output, checkpoint)
            self.report.remove(*ANALYSIS_FILES, *REVIEW_FILES)
        saved = Recipe({name: value for name, value in self.recipe.values.items() if name != "overwrite"})
        self.output.write_record(RUN_FILE, dict(description))
        if not self._keeps_recipe:
            with self.output.writing(RECIPE_FILE) as stage:
                write_text(stage / RECIPE_FILE, saved.to_yaml())
