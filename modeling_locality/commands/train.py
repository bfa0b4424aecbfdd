"""`train`: one run, from its recipe to its finished folder."""

import hashlib
import logging
import math
import multiprocessing
import os
import shutil
import time
from collections.abc import Sized
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments, set_seed
from transformers.trainer_callback import ExportableState

from ..core import files
from ..core.devices import announce_device
from ..core.errors import RunError, UserError, blaming_input
from ..core.locations import is_local_path, resolved_name
from ..core.options import coerce
from ..core.output_folder import OutputFolder
from ..core.run_record import Holdout, RunRecord
from ..core.storage import read_record
from ..data.inputs import Images
from ..data.loading import Data
from ..data.rows import ImageRows, Rows, sample_of
from ..metrics.review import NO_SCORE, Curves
from ..reports.analysis_page import analysis_sections, write_report
from ..reports.card import stage_card
from ..reports.formatting import cell_text, html_table
from ..reports.review_page import write_reviews, write_unscored
from ..tasks.settings import Settings
from ..tasks.task import Setup, Task
from ..training.checkpoints import restored_step, write_staged, writing_together
from ..training.compat import is_worker_importing_script
from ..training.hub.upload import require_license
from ..training.locality_callback import LocalityCallback
from ..training.progress import show_progress
from ..training.publishing import push_with_arguments
from ..training.stopping import EarlyStopping
from ..training.time_budget import TimeBudget
from ..training.trainer import LocalityTrainer
from .in_memory import with_locations
from .recipes.arguments import require_main_guard, require_optimizer, training_arguments
from .recipes.recipe import Recipe
from .run_folder import RunFolder

logger = logging.getLogger(__name__)

Results = dict[str, Any]  # the Trainer's metrics by name, as `all_results.json` holds them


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
    if results and loaded.value("holdout_fraction") == 0:
        headline = {"score": NO_SCORE} | headline
    return Run(loaded.output_dir, results, headline)


def is_finished(recipe: Recipe) -> bool:
    """Check a recipe and its folder without training, and say whether the folder holds the finished run."""
    folder = RunFolder(recipe)
    # A study may have kept only a finished run's small result files, without its recipe and its weights.
    if not folder.output.owns(files.RUN_RESULTS_FILE) or (folder.path / files.RECIPE_FILE).exists():
        folder.require_usable()
    return folder.is_finished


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
    settings = folder.settings
    announce_device(args.device, _precision(args), max(args.world_size, args.n_gpu))
    if args.n_gpu > 1:
        logger.warning(
            f"One process has {args.n_gpu} GPUs and a batch of {args.train_batch_size}. Prefer `accelerate launch`."
        )

    set_seed(args.seed)
    setup = task.set_up(settings, args)
    if not settings.data.is_format_1:  # `evaluate` knows a model of format 1 by its processor having no `intensity`
        setup.collator.processor.intensity = asdict(setup.data.intensity)
    record = _describe(folder.recipe, settings, args, setup.data)
    folder.require_same_conditions(record)

    locality = LocalityCallback(num_images=settings.run.locality_images, scores=[task.main_score])
    if settings.run.locality_images:
        setup.callbacks.append(locality)
    trainer = _build_trainer(setup, settings, args, started)
    trainer.safe_stop.deadline = deadline
    trainer.card_section = task.card
    trainer.accelerator.wait_for_everyone()  # every process has read the folder before the main one changes it
    with writing_together(args, "the recipe"):
        if trainer.is_world_process_zero():
            folder.begin(record)

    num_trained = sum(parameter.numel() for parameter in setup.model.parameters() if parameter.requires_grad)
    scoring = f"scoring on {setup.data.eval_name}" if "eval" in setup.data.rows else "without a score"
    logger.info(f"Training {num_trained:,} parameters in {folder.path}; {scoring}.")
    results = dict(trainer.train(resume_from_checkpoint=True).metrics)
    write_staged(args, folder.path, "the final model", lambda stage: trainer.save_model(stage, _internal_call=True))

    try:
        if "eval" in setup.data.rows:
            results |= _final_scores(trainer, setup.data.rows["eval"])
        else:
            results["step"] = trainer.state.global_step
            if locality.num_images:
                images = Images(setup.data.rows["train"], "a sample of the training images", locality.num_images)
                locality.result = locality.measure(trainer.model, trainer.processing_class, images)
        results["train_samples"] = _count_used_images(setup, trainer)
        results["world_size"] = args.world_size
        if trainer.is_world_process_zero():
            _write_results(task, trainer, setup, locality, results, folder)
    except (RunError, UserError) as error:
        raise type(error)(
            f"{error}\nThe trained model is saved in {folder.path}. To get its report too, fix that and run the same "
            "command, which resumes from the last checkpoint."
        ) from error


def _precision(args: TrainingArguments) -> str:
    if args.bf16:
        return "bfloat16"
    return "float16" if args.fp16 else "float32"


def _length(rows: Rows | None) -> int | None:
    return len(rows) if isinstance(rows, Sized) else None


def _describe(recipe: Recipe, settings: Settings, args: TrainingArguments, data: Data) -> RunRecord:
    name = settings.data.data
    is_demo = name.startswith("demo:")
    holdout = None
    if data.holdout_fraction is not None:
        holdout = Holdout(data=resolved_name(name), fraction=data.holdout_fraction)
        if data.unlabeled is not None:
            holdout["unlabeled_data"] = resolved_name(recipe.value("unlabeled_data"))
    return RunRecord(
        recipe=recipe.public_values(),
        dataset=None if is_demo or is_local_path(name) else name,
        data_name=name if is_demo else "a local data set",
        eval_split=data.eval_name,
        base_model=None if is_local_path(settings.run.model) else settings.run.model,
        holdout=holdout,
        data_version=settings.data_version,
        license=settings.run.license,
        precision=_precision(args),
        conditions={
            "processes": args.world_size,
            "total batch size": args.train_batch_size * args.world_size * args.gradient_accumulation_steps,
            "training images": _length(data.rows["train"]),
            "unlabelled images": None if data.unlabeled is None else len(data.unlabeled),
            "workers that share the stream": args.dataloader_num_workers if settings.data.streaming else None,
            "fingerprint of the classes": hashlib.sha256(ascii(data.class_names).encode()).hexdigest()[:12],
        },
    )


def _build_trainer(setup: Setup, settings: Settings, args: TrainingArguments, started: float) -> LocalityTrainer:
    run = settings.run
    train_rows = setup.data.rows["train"]
    start_method = args.dataloader_multiprocessing_context or multiprocessing.get_start_method()
    if args.dataloader_num_workers and start_method == "fork" and isinstance(train_rows, ImageRows):
        train_rows.fill_cache()
    eval_rows = setup.data.rows.get("eval")
    num_eval_rows = _length(eval_rows)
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


def _final_scores(trainer: LocalityTrainer, rows: Rows) -> Results:
    """Score the kept weights on all of `rows`. The result also has the step and the epoch that they come from."""
    history = trainer.state.log_history
    best_step = restored_step(trainer.args, trainer.state)
    scored_subsets = rows is not trainer.eval_dataset or trainer.cut_evaluations_short()
    if best_step is None and not scored_subsets:
        if not (trainer.last_scores and trainer.latest_results()):  # a resumed run has no scores in memory
            trainer.evaluate()
        return trainer.latest_results() | trainer.last_scores
    trainer.evaluate(rows)
    # This evaluation leaves the log, because it is of other images or of an earlier step than the curves there.
    scores = history.pop() | trainer.last_scores
    if best_step is not None:
        scores["step"] = best_step
        scores["epoch"] = next(entry["epoch"] for entry in history if entry["step"] == best_step)
    return scores


def _count_used_images(setup: Setup, trainer: LocalityTrainer) -> int | None:
    available = _length(setup.data.rows["train"])
    if setup.count_used_images is None:
        return available
    used = setup.count_used_images(trainer.state)
    if used != available:
        logger.warning(f"The run ended when it had used {used} of the {available} training images. Run it for longer.")
    return used


def _write_results(
    task: Task, trainer: LocalityTrainer, setup: Setup, locality: LocalityCallback, results: Results, folder: RunFolder
) -> None:
    """Write the report, the model card and the scores."""
    name = folder.path.resolve().name
    config = trainer.model.config
    curves = Curves.of(trainer.state.log_history, task.main_score)
    scores = {key.removeprefix("eval_"): value for key, value in results.items()}
    analysis = locality.result
    if analysis is not None:
        analysis.name = name
    with folder.report.writing("the report") as stage:
        if trainer.last_scorer is None:
            write_unscored(stage, name, curves.training_loss, analysis_sections([analysis], stage) if analysis else [])
        elif review := trainer.last_scorer.review(config, scores):
            review.curves = curves
            # The saved model is read again, because the trained one may be sharded among the processes.
            task.add_pictures(review, folder.path, setup.collator.processor, setup.data.rows["eval"])
            write_reviews(stage, [(name, review)], analysis_sections([analysis], stage) if analysis else [])
        elif analysis is not None:
            write_report([analysis], stage, task.report_sections(results, config))

    output = OutputFolder(folder.path)
    with output.writing("the model card") as stage:
        trainer.state.save_to_json(str(stage / files.TRAINER_STATE_FILE))
        # The card describes the config beside it.
        shutil.copyfile(folder.path / files.CONFIG_FILE, stage / files.CONFIG_FILE)
        if analysis is not None:
            shutil.copyfile(folder.report.path / files.HEADS_PLOT_FILE, stage / files.CARD_PLOT_FILE)
        stage_card(output, stage, task.card, results=results)
    output.write_record(files.RUN_RESULTS_FILE, results)  # last, because it marks the run as finished
