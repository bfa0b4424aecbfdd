"""Deciding what a run may do in its folder: start, resume, or leave a finished run alone."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from transformers import TrainingArguments

from ..core import files
from ..core.errors import NewerFormat, RunError, UserError, some
from ..core.locations import is_local_path, shell_word, shown_name
from ..core.output_folder import OutputFolder
from ..core.run_record import DATA_VERSION, Conditions, Holdout, RunRecord, SeenPhotos
from ..core.storage import read_record, write_record, write_text
from ..data.loading import Data
from ..data.sources.finding import stamp_files
from ..tasks.settings import RunOptions, Settings
from ..tasks.task import SupervisedTask
from ..training.checkpoints import (
    last_complete_checkpoint,
    list_checkpoints,
    remove_checkpoint,
    require_free_checkpoints,
)
from .migration import migrate, rereadings, run_of, seen_photos, unrecorded_checkpoints, version_of
from .recipes.arguments import precision_of
from .recipes.files import read_recipe_file
from .recipes.recipe import DATA_KEYS, Recipe

logger = logging.getLogger(__name__)

_OUTPUTS = (
    files.RUN_RESULTS_FILE,
    files.SEEN_PHOTOS_FILE,
    files.HISTORY_FILE,
    files.CARD_PLOT_FILE,
    files.TRAINER_STATE_FILE,
    *files.MODEL_FILES,
)
_REPORT_FILES = (*files.ANALYSIS_FILES, *files.REVIEW_FILES)
_FINGERPRINT = "fingerprint of the data"
# A new run may share its folder with files such as these, which job schedulers and people leave there.
_TOLERATED_ENDINGS = (".log", ".out", ".err", ".txt", ".yaml", ".yml", files.CARD_FILE)


class RunFolder:
    """A run's folder, with its `recipe` and `settings`. Both are migrated if an earlier release started the run."""

    def __init__(self, recipe: Recipe) -> None:
        self.path = recipe.output_dir
        self._recipe_name = recipe.name
        self._stored = _read_run(self.path)
        # A run's files are known by their names where the record of them is missing, as in format 1 or a partial copy.
        is_unrecorded = self._stored and not (self.path / files.RECORD_FILE).exists()
        own = [files.RUN_FILE, files.RECIPE_FILE, *_OUTPUTS, *unrecorded_checkpoints(self.path)]
        self.output = OutputFolder(self.path, own if is_unrecorded else ())
        self.report = OutputFolder(self.path / files.REPORT_FOLDER, _REPORT_FILES if is_unrecorded else ())
        starts_again = recipe.overwrite and self.has_results
        self._is_old = False
        if self._stored and (self.path / files.RECIPE_FILE).is_file() and self.has_progress and not starts_again:
            self._is_old = version_of(self._stored) < DATA_VERSION
            self.recipe, self.settings = migrate(recipe, self.path)
        else:
            self.recipe = recipe
            self.settings = recipe.parse()

    def settings_for_data(self) -> Settings:
        """Return the settings, with the photos whose labels the starting model has learnt. Those are never scored."""
        model = self.settings.run.model
        if not model or self._is_old or not isinstance(self.recipe.task, SupervisedTask):  # old runs keep their holdout
            return self.settings
        earlier = _read_run(run_of(model))
        if not earlier or earlier["recipe"].get("task", RunOptions.task) != self.recipe.value("task"):
            return self.settings  # another task has not learnt these labels
        seen = SeenPhotos(trained=seen_photos(model, self.settings.data.data).trained)
        return replace(self.settings, data=replace(self.settings.data, seen=seen))

    @property
    def has_results(self) -> bool:
        return (self.path / files.RUN_RESULTS_FILE).exists()

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds anything that starting another run would lose."""
        return self.has_results or self.output.owns(files.CONFIG_FILE) or bool(list_checkpoints(self.path))

    @property
    def is_finished(self) -> bool:
        return self.output.owns(files.RUN_RESULTS_FILE) and not self.recipe.overwrite

    @property
    def _knows_its_data(self) -> bool:
        """Whether the stored run has a fingerprint of its data. Earlier releases knew their data by its path."""
        return self._stored is not None and _FINGERPRINT in self._stored["conditions"]

    @cached_property
    def data_stamp(self) -> str:
        """A hash of the data files' sizes and times. It is taken before the data is read, so that no edit is missed."""
        values = [self.recipe.value(name) for name in (*DATA_KEYS, "color_map")] + (
            self.settings.data.class_names or []
        )[:1]
        return stamp_files(filter(is_local_path, values), left_out=self.path.resolve())

    @property
    def data_may_have_changed(self) -> bool:
        """Whether the data must be read, to tell if the finished run is still of it. The Hub is not asked again."""
        if not self._stored or not self._knows_its_data:
            return False
        if self.recipe.differences(self._stored_recipe()):  # the data is at another place
            return True
        return is_local_path(self.settings.data.data) and self._stored.get("data_stamp") != self.data_stamp

    def require_same_data(self, is_main: bool) -> None:
        """Read the data, and refuse it unless the finished run trained on it. Its new stamp saves reading it again."""
        assert self._stored is not None
        stamp = self.data_stamp
        data = self.recipe.task.load_data(self.settings_for_data())
        self._refuse_if_changed(self._condition_changes(_data_conditions(data)))
        if is_main and data.is_all_inside:
            with suppress(UserError, RunError):  # the folder may be read-only, or its record edited
                self.output.write_record(files.RUN_FILE, {**self._stored, "data_stamp": stamp})

    def describe(self, args: TrainingArguments, data: Data, stamp: str) -> RunRecord:
        """Return the record of the run that would train on `data` now."""
        settings = self.settings
        name = settings.data.data
        is_demo = name.startswith("demo:")
        fraction = data.seen.holdout_fraction
        return RunRecord(
            recipe=self.recipe.public_values(),
            dataset=None if is_demo or is_local_path(name) else name,
            data_name=name if is_demo else "a local data set",
            eval_split=data.eval_name,
            base_model=None if is_local_path(settings.run.model) else settings.run.model,
            holdout=None if fraction is None else Holdout(fraction=fraction),
            data_stamp=stamp if data.is_all_inside else None,
            recipe_name=self._recipe_name,
            model_name=settings.run.model and shown_name(settings.run.model),
            data_version=DATA_VERSION,
            license=settings.run.license,
            precision=precision_of(args),
            conditions={
                "processes": args.world_size,
                "total batch size": args.train_batch_size * args.world_size * args.gradient_accumulation_steps,
                "workers that share the stream": args.dataloader_num_workers if settings.data.streaming else None,
                **_data_conditions(data),
            },
        )

    def _stored_recipe(self) -> Recipe:
        return Recipe.of(read_recipe_file(self.path / files.RECIPE_FILE))

    def _recipe_changes(self) -> list[str]:
        return self.recipe.differences(self._stored_recipe(), ignored=DATA_KEYS if self._knows_its_data else ())

    def _condition_changes(self, conditions: Conditions) -> list[str]:
        stored = self._stored["conditions"] if self._stored else {}
        names = [name for name in stored if name in conditions and stored[name] != conditions[name]]
        return [f"{name}: {stored[name]} -> {conditions[name]}" for name in names]

    def _refuse_if_changed(self, changes: list[str]) -> None:
        if not changes:
            return
        listed = "\n  ".join(changes)
        advice = "Give another `--output_dir`, or `--overwrite` to discard that run."
        if _FINGERPRINT in listed:
            advice = f"Its photos or their labels have changed. {advice}"
        if self._is_old and not self.has_results and (checkpoint := last_complete_checkpoint(self.path)):
            advice += (
                " An earlier release started it, with other shipped recipes and rules for reading data. If "
                f"`locality train {shell_word(str(self.path / files.RECIPE_FILE))}` does not resume it, start from "
                f"its weights with `--model {shell_word(str(checkpoint))}` and another `--output_dir`."
            )
        raise UserError(f"{self.path} holds a different run:\n  {listed}\n{advice}")

    @property
    def _keeps_edited_recipe(self) -> bool:
        """Whether the user has edited `recipe.yaml` in a way that leaves it a description of this run."""
        is_edited = (self.path / files.RECIPE_FILE).is_file() and not self.output.owns(files.RECIPE_FILE)
        return is_edited and self.output.wrote(files.RECIPE_FILE) and not self._recipe_changes()

    def require_usable(self) -> None:
        """Refuse a folder that holds other files or a different run. Nothing is written."""
        if not self._stored:
            names = sorted(path.name for path in self.path.glob("[!.]*"))
            others = [name for name in names if name == files.RECIPE_FILE or not name.endswith(_TOLERATED_ENDINGS)]
            if others:
                raise UserError(f"{self.path} holds other files ({some(others, 3)}). Give an empty `--output_dir`.")
        elif self.has_progress and not self.recipe.overwrite:
            self._refuse_if_changed(self._recipe_changes())
        if not self.is_finished:
            self.output.require_free(files.RUN_FILE, *_OUTPUTS)
            require_free_checkpoints(self.output)
            self.report.require_free(*_REPORT_FILES)
            if not self._keeps_edited_recipe:
                self.output.require_free(files.RECIPE_FILE)
        model = self.settings.run.model
        if self.recipe.overwrite and model and Path(model).resolve().is_relative_to(self.path.resolve()):
            raise UserError("`--overwrite` would delete the checkpoint that `model` starts from. Use another folder.")

    def resumes(self, record: RunRecord, data: Data) -> bool:
        """Say whether the folder holds this run, unfinished. Repeating a command resumes, even with `overwrite`.

        Other data or another number of processes make it another run, which is refused without `overwrite`.
        """
        if not self._stored or not self.has_progress or self.has_results:
            return False
        changes = self._recipe_changes() + self._condition_changes(record["conditions"])
        changes += rereadings(self._stored, self.settings, data)
        if not self.recipe.overwrite:
            self._refuse_if_changed(changes)
        earlier = self._stored.get("precision", record["precision"])
        if not changes and earlier != record["precision"]:
            logger.warning(
                f"This run was trained in {earlier} and goes on in {record['precision']}, which `bf16: auto` chose "
                "for this machine. Its weights will differ from those of a run that was never stopped."
            )
        return not changes

    def begin(self, record: RunRecord, data: Data, resumes: bool) -> None:
        """Write the run's records and recipe. Only now, when all is checked, does `overwrite` delete anything."""
        if resumes and self._stored:
            record["data_version"] = version_of(self._stored)
            record["recipe_name"] = self._stored.get("recipe_name")  # it may be resumed from its own `recipe.yaml`
        elif self.recipe.overwrite:
            self.output.remove(*_OUTPUTS, "*.py")  # an earlier release's model may have had other files of code
            for checkpoint in list_checkpoints(self.path):
                remove_checkpoint(self.output, checkpoint)
            self.report.remove(*_REPORT_FILES)
        with self.output.writing("the recipe") as stage:
            write_record(stage / files.RUN_FILE, record)
            data.seen.save(stage / files.SEEN_PHOTOS_FILE)
            if not self._keeps_edited_recipe:
                write_text(stage / files.RECIPE_FILE, self.recipe.to_yaml())


def _read_run(folder: Path) -> RunRecord | None:
    """Return the folder's `run.json`, or None if it has none or that file is the user's own."""
    try:
        record = read_record(folder / files.RUN_FILE)
    except NewerFormat:
        raise
    except UserError:
        return None
    return record if record.keys() >= {"format_version", "recipe", "conditions"} else None


def _data_conditions(data: Data) -> Conditions:
    return {
        "training images": data.num_trained,
        "unlabelled images": None if data.unlabeled is None else len(data.unlabeled),
        "fingerprint of the classes": hashlib.sha256(ascii(data.class_names).encode()).hexdigest()[:12],
        _FINGERPRINT: data.fingerprint,
    }
