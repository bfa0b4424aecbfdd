"""`train`: one run, from its recipe to its finished folder."""

import logging
import math
import multiprocessing
import os
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments, set_seed
from transformers.trainer_callback import ExportableState

from ..core import files
from ..core.devices import announce_device
from ..core.errors import RunError, UserError, blaming_input
from ..core.options import coerce
from ..core.storage import read_record
from ..data.rows import ImageRows, sample_of
from ..metrics.review import NO_SCORE
from ..reports.formatting import cell_text, html_table
from ..tasks.settings import Settings
from ..tasks.task import Setup, Task
from ..training.checkpoints import write_staged, writing_together
from ..training.compat import is_worker_importing_script
from ..training.hub.upload import require_license
from ..training.locality_callback import LocalityCallback
from ..training.parallel import max_over_processes
from ..training.progress import show_progress
from ..training.publishing import push_with_arguments
from ..training.stopping import EarlyStopping
from ..training.time_budget import TimeBudget
from ..training.trainer import LocalityTrainer
from .in_memory import with_locations
from .recipes.arguments import precision_of, require_main_guard, require_optimizer, training_arguments, turn_scoring_off
from .recipes.recipe import Recipe
from .run_folder import RunFolder
from .run_results import Results, final_results, write_results

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: The folder of the model, which loads with `from_pretrained`.
        results: What `all_results.json` holds. Empty on every process but the main one.
        headline: The figures of `results` that matter most.
    """

    folder: Path
    results: Results
    headline: Results

    @property
    def report(self) -> Path | None:
        """The run's `report.html`, if it has one."""
        path = self.folder / files.REPORT_FOLDER / files.REPORT_FILE
        return path if path.exists() else None

    def __repr__(self) -> str:
        figures = (f"{name}={cell_text(value)}" for name, value in self.headline.items())
        return f"Run({', '.join([repr(str(self.folder)), *figures])})"

    def _repr_html_(self) -> str:
        return html_table(("Figure", "Value"), self.headline.items(), str(self.folder))


def train(recipe: str | os.PathLike, **keys: Any) -> Run:
    """Start or resume a run, as `locality train` does. A finished run is returned without training.

    Args:
        recipe: A shipped recipe's name, such as `segmentation/finetune`, or a YAML file.
        keys: Recipe keys that override it, such as `model`, `data`, `output_dir` or `max_steps`. `model` may also be a
            model, and `data` a `Dataset` or `DatasetDict`. A copy of each is then kept in the Hugging Face cache, so
            that the same call resumes, and the model itself is left as it was.

    Returns:
        The run, with its `folder` and its `results`.
    """
    if is_worker_importing_script():
        raise SystemExit(1)  # the script has no guard, which the parent process explains
    loaded = Recipe.load(coerce("recipe", recipe, str), with_locations(keys))
    results = run_recipe(loaded)
    shown = [f"eval_{name}" for name in loaded.task.card.scores]
    shown += ["eval_samples", "eval_min_mad", "eval_mean_entropy", "eval_max_outlier_fraction"]
    shown += ["train_samples_per_second"]
    headline = {name: results[name] for name in shown if name in results}
    if results and not any(name.startswith("eval_") for name in results):
        headline = {"score": NO_SCORE} | headline
    return Run(loaded.output_dir, results, headline)


def is_finished(recipe: Recipe) -> bool:
    """Check a recipe and its folder without training, and say whether the folder holds the finished run."""
    folder = RunFolder(recipe)
    # A study may have kept only a finished run's small result files, without its recipe and its weights.
    has_only_results = folder.has_results and not (folder.path / files.RECIPE_FILE).exists()
    if has_only_results and "train_runtime" in read_record(folder.path / files.RUN_RESULTS_FILE):
        return not recipe.overwrite
    folder.require_usable()
    return folder.is_finished and not folder.data_may_have_changed


def run_recipe(recipe: Recipe, deadline: float = math.inf) -> Results:
    """Start, resume or skip a run, and push it if the recipe asks. Only the main process gets the results.

    At the `deadline`, which is a reading of `time.monotonic`, the run saves a checkpoint and raises `Paused`.
    """
    folder = RunFolder(recipe)
    license = folder.settings.run.license
    args = training_arguments(folder.settings, recipe.task)
    args.output_dir = str(folder.path)
    is_main = args.process_index == 0
    if not is_main:
        logging.getLogger("modeling_locality").setLevel(logging.ERROR)
    folder.require_usable()
    if license and args.push_to_hub:
        require_license(license)

    with folder.output.locked() if is_main and not folder.is_finished else nullcontext():
        if folder.is_finished:
            if max_over_processes(args, folder.data_may_have_changed):
                folder.require_same_data(is_main)
            logger.warning(f"{folder.path} holds this run, finished. Give `--overwrite` to train it again.")
        else:
            _run(recipe.task, folder, args, deadline)
    if not is_main:
        return {}
    if args.push_to_hub:
        commit = push_with_arguments(args, folder.path, recipe.task.card, message="End of training", license=license)
        logger.info(f"Pushed to {commit.repo_url}")
    return read_record(folder.path / files.RUN_RESULTS_FILE)


def _run(task: Task, folder: RunFolder, args: TrainingArguments, deadline: float) -> None:
    """Load the data, build the model, train, save, score and report."""
    require_main_guard(args)
    started = time.monotonic()
    settings = folder.settings_for_data()
    announce_device(args.device, precision_of(args), max(args.world_size, args.n_gpu))
    if args.n_gpu > 1:
        logger.warning(
            f"One process has {args.n_gpu} GPUs and a batch of {args.train_batch_size}. Prefer `accelerate launch`."
        )

    set_seed(args.seed)
    stamp = folder.data_stamp
    setup = task.set_up(settings, args)
    if "eval" not in setup.data.rows:
        turn_scoring_off(args)
    setup.collator.processor.intensity = asdict(setup.data.intensity)
    record = folder.describe(args, setup.data, stamp)
    resumes = folder.resumes(record, setup.data)

    locality = LocalityCallback(num_images=settings.run.locality_images, scores=[task.main_score])
    if settings.run.locality_images:
        setup.callbacks.append(locality)
    trainer = _build_trainer(setup, settings, args, started)
    trainer.safe_stop.deadline = deadline
    trainer.card_section = task.card
    trainer.accelerator.wait_for_everyone()  # every process has read the folder before the main one changes it
    with writing_together(args, "the recipe"):
        if trainer.is_world_process_zero():
            folder.begin(record, setup.data, resumes)

    num_trained = sum(parameter.numel() for parameter in setup.model.parameters() if parameter.requires_grad)
    scoring = f"scoring on {setup.data.eval_name}" if "eval" in setup.data.rows else "without a score"
    logger.info(f"Training {num_trained:,} parameters in {folder.path}; {scoring}.")
    results = dict(trainer.train(resume_from_checkpoint=True).metrics)
    if setup.finish:
        setup.finish(trainer.state)
    write_staged(args, folder.path, "the final model", lambda stage: trainer.save_model(stage, _internal_call=True))

    try:
        results |= final_results(trainer, setup, locality)
        if trainer.is_world_process_zero():
            write_results(task, trainer, setup, locality, results, folder)
    except (RunError, UserError) as error:
        raise type(error)(
            f"{error}\nThe trained model is saved in {folder.path}. To get its report too, fix that and run the same "
            "command, which resumes from the last checkpoint."
        ) from error


def _build_trainer(setup: Setup, settings: Settings, args: TrainingArguments, started: float) -> LocalityTrainer:
    run = settings.run
    train_rows = setup.data.rows["train"]
    start_method = args.dataloader_multiprocessing_context or multiprocessing.get_start_method()
    if args.dataloader_num_workers and start_method == "fork" and isinstance(train_rows, ImageRows):
        train_rows.fill_cache()
    eval_rows = setup.data.rows.get("eval")
    num_eval_rows = len(eval_rows) if isinstance(eval_rows, ImageRows) else None
    # A few images must not choose the best checkpoint.
    if eval_rows is not None and run.progress_samples and not args.load_best_model_at_end:
        eval_rows = sample_of(eval_rows, run.progress_samples)

    # The budget comes after the task's callbacks, so the time that they take to resume is not charged to it.
    callbacks = list(setup.callbacks)
    if run.max_minutes:
        callbacks.append(TimeBudget(run.max_minutes, started, settings.training.get("num_train_epochs")))
    if run.early_stopping_patience:
        callbacks.append(EarlyStopping(run.early_stopping_patience))
    if args.restore_callback_states_from_checkpoint and any(isinstance(each, ExportableState) for each in callbacks):
        raise UserError("This run restores its own state. Leave out `restore_callback_states_from_checkpoint`.")

    require_optimizer(args, setup.model)
    with blaming_input("Invalid training arguments", ImportError):
        trainer = setup.trainer_class(
            model=setup.model,
            args=args,
            data_collator=setup.collator,
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            compute_loss_func=setup.loss,
            callbacks=callbacks,
            **asdict(settings.optimizer),
        )
    show_progress(trainer, num_eval_rows, is_timed=bool(run.max_minutes))
    return trainer
