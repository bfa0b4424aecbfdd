"""Deciding what a run may do in its folder: start, resume, or leave a finished run alone."""

import logging
from pathlib import Path

from ..core import files
from ..core.errors import UserError, some
from ..core.output_folder import OutputFolder
from ..core.run_record import RunRecord
from ..core.storage import read_record, write_text
from ..core.unrecorded_files import unrecorded_own_files
from ..training.checkpoints import list_checkpoints, remove_checkpoint, require_free_checkpoints
from .migration import migrate
from .recipes.files import read_recipe_file
from .recipes.recipe import Recipe

logger = logging.getLogger(__name__)

_OUTPUTS = (
    files.RUN_RESULTS_FILE,
    files.HISTORY_FILE,
    files.CARD_PLOT_FILE,
    files.TRAINER_STATE_FILE,
    *files.MODEL_FILES,
)
# A new run may share its folder with files such as these, which job schedulers and people leave there.
_TOLERATED_ENDINGS = (".log", ".out", ".err", ".txt", ".yaml", ".yml", files.CARD_FILE)


class RunFolder:
    """A run's folder, with its `recipe` and `settings`. Both are migrated if an earlier release started the run."""

    def __init__(self, recipe: Recipe) -> None:
        self.output = OutputFolder(recipe.output_dir)
        self.path = self.output.path
        self.report = OutputFolder(self.path / files.REPORT_FOLDER)
        starts_again = recipe.overwrite and self._has_results
        if self._has_record and (self.path / files.RECIPE_FILE).is_file() and self.has_progress and not starts_again:
            self.recipe, self.settings = migrate(recipe, self._stored_recipe(), self._stored_record())
        else:
            self.recipe = recipe
            self.settings = recipe.parse()

    @property
    def _has_record(self) -> bool:
        return files.RUN_FILE in unrecorded_own_files(self.path)  # by its contents, so an edited record counts

    @property
    def _has_results(self) -> bool:
        return (self.path / files.RUN_RESULTS_FILE).exists()

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds anything that starting another run would lose."""
        return self._has_results or self.output.owns(files.CONFIG_FILE) or bool(list_checkpoints(self.path))

    @property
    def is_finished(self) -> bool:
        return self.output.owns(files.RUN_RESULTS_FILE) and not self.recipe.overwrite

    def _stored_recipe(self) -> Recipe:
        return Recipe.of(read_recipe_file(self.path / files.RECIPE_FILE))

    def _stored_record(self) -> RunRecord:
        return read_record(self.path / files.RUN_FILE)

    def _recipe_changes(self) -> list[str]:
        return self.recipe.differences(self._stored_recipe())

    def _condition_changes(self, record: RunRecord) -> list[str]:
        changes = []
        for name, old in self._stored_record()["conditions"].items():
            new = record["conditions"].get(name)
            if old != new:
                changes.append(f"{name}: {old} -> {new}")
        return changes

    def _refuse_if_changed(self, changes: list[str]) -> None:
        if changes:
            listed = "\n  ".join(changes)
            advice = "Give another `--output_dir`, or `--overwrite` to discard that run."
            raise UserError(f"{self.path} holds a different run:\n  {listed}\n{advice}")

    @property
    def _keeps_edited_recipe(self) -> bool:
        """Whether the user has edited `recipe.yaml` in a way that leaves it a description of this run."""
        is_edited = (self.path / files.RECIPE_FILE).is_file() and not self.output.owns(files.RECIPE_FILE)
        return is_edited and self.output.wrote(files.RECIPE_FILE) and not self._recipe_changes()

    def require_usable(self) -> None:
        """Refuse a folder that holds other files or a different run. Nothing is written."""
        if not self._has_record:
            names = sorted(path.name for path in self.path.glob("[!.]*"))
            others = [name for name in names if name == files.RECIPE_FILE or not name.endswith(_TOLERATED_ENDINGS)]
            if others:
                raise UserError(f"{self.path} holds other files ({some(others, 3)}). Give an empty `--output_dir`.")
        elif self.has_progress and not self.recipe.overwrite:
            self._refuse_if_changed(self._recipe_changes())
        if not self.is_finished:
            self.output.require_free(files.RUN_FILE, *_OUTPUTS)
            require_free_checkpoints(self.output)
            self.report.require_free(*files.ANALYSIS_FILES, *files.REVIEW_FILES)
            if not self._keeps_edited_recipe:
                self.output.require_free(files.RECIPE_FILE)
        model = self.settings.run.model
        if self.recipe.overwrite and model and Path(model).resolve().is_relative_to(self.path.resolve()):
            raise UserError("`--overwrite` would delete the checkpoint that `model` starts from. Use another folder.")

    def require_same_conditions(self, record: RunRecord) -> None:
        """Refuse to resume on other data or with another number of processes, and warn of another precision."""
        if self.has_progress and not self.recipe.overwrite:
            self._refuse_if_changed(self._condition_changes(record))
        if not self._resumes(record):
            return
        earlier = self._stored_record().get("precision", record["precision"])
        if earlier != record["precision"]:
            logger.warning(
                f"This run was trained in {earlier} and goes on in {record['precision']}, which `bf16: auto` chose "
                "for this machine. Its weights will differ from those of a run that was never stopped."
            )

    def _resumes(self, record: RunRecord) -> bool:
        """Say whether the folder holds this run, unfinished. Repeating a command resumes, even with `overwrite`."""
        if self._has_results or not self.has_progress:
            return False
        return not self._recipe_changes() and not self._condition_changes(record)

    def begin(self, record: RunRecord) -> None:
        """Write the run's record and recipe. Only now, when everything is checked, does `overwrite` delete anything."""
        if self.recipe.overwrite and not self._resumes(record):
            self.output.remove(*_OUTPUTS, *files.OLD_CODE_FILES)
            for checkpoint in list_checkpoints(self.path):
                remove_checkpoint(self.output, checkpoint)
            self.report.remove(*files.ANALYSIS_FILES, *files.REVIEW_FILES)
        self.output.write_record(files.RUN_FILE, record)
        if not self._keeps_edited_recipe:
            with self.output.writing(files.RECIPE_FILE) as stage:
                write_text(stage / files.RECIPE_FILE, self.recipe.to_yaml())
