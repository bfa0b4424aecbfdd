"""`train`."""

import dataclasses
import hashlib
import logging
import math
import multiprocessing
import os
import shutil
import time
from collections.abc import Sized
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments, set_seed

from ..analysis.figures import Analysis
from ..core.devices import announce_device
from ..core.errors import blaming_input
from ..core.files import (
    CARD_PLOT_FILE,
    HEADS_PLOT_FILE,
    REPORT_FILE,
    REPORT_FOLDER,
    RUN_RESULTS_FILE,
    TRAINER_STATE_FILE,
)
from ..core.locations import is_local_path, resolved_name
from ..core.output_folder import OutputFolder
from ..core.parsing import coerce
from ..core.storage import Json, read_record
from ..data.loading import Data
from ..data.rows import ImageRows, Rows, sample_of
from ..hub.licenses import require_license
from ..hub.upload import push_folder
from ..recipes.arguments import precision_name, training_arguments
from ..recipes.recipe import Recipe
from ..recipes.trainer_checks import require_optimizer
from ..reports.analysis_page import analysis_sections, write_report
from ..reports.card import stage_card
from ..reports.cells import cell_text
from ..reports.notebook import html_table
from ..reports.review import Curves
from ..reports.review_page import write_reviews
from ..tasks.task import Setup, Task
from ..trainer.checkpoints import restored_step
from ..trainer.early_stopping import EarlyStopping
from ..trainer.locality_callback import LocalityCallback
from ..trainer.optimizers import OptimizerOptions
from ..trainer.progress import show_progress
from ..trainer.publishing import repo_name
from ..trainer.trainer import LocalityTrainer
from .in_memory import with_locations
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: It holds the model, and loads with `from_pretrained`.
        results: What `all_results.json` holds. Empty on every process but the main one.
        headline: The figures of `results` that matter most.
    """

    folder: Path
    results: Json
    headline: Json

    @property
    def report(self) -> Path | None:
        """The run's `report.html`, if it has one."""
        path = self.folder / REPORT_FOLDER / REPORT_FILE
        return path if path.exists() else None

    def __repr__(self) -> str:
        figures = (f"{name}={cell_text(value)}" for name, value in self.headline.items())
        return f"Run({', '.join([repr(str(self.folder)), *figures])})"

    def _repr_html_(self) -> str:
        return html_table(("Figure", "Value"), self.headline.items(), str(self.folder))


def train(recipe: str | os.PathLike, **keys: Any) -> Run:
    """Start or resume a run, as `locality train` does. A finished one is only read.

    Args:
        recipe: A shipped recipe's name, such as `segmentation/finetune`, or a YAML file.
        keys: Recipe keys that override it, such as `model`, `data`, `output_dir` or `max_steps`. `model` may also be a
            model, and `data` a `Dataset` or `DatasetDict`. A copy of each is then kept in the Hugging Face cache, so
            that the same call resumes, and the model itself is left as it was.

    Returns:
        The run, with its `folder` and its `results`.
    """
    loaded = Recipe.load(coerce("recipe", recipe, str), with_locations(keys))
    results = run_recipe(loaded) or {}
    shown = (*loaded.task.card.scores, "samples", "min_mad", "mean_entropy", "max_outlier_fraction")
    names = [*(f"eval_{name}" for name in shown), "train_samples_per_second"]
    headline = {name: results[name] for name in names if name in results}
    return Run(Path(loaded["output_dir"]).expanduser(), results, headline)


def run_recipe(recipe: Recipe, deadline: float = math.inf) -> dict[str, Any] | None:
    """Start, resume or skip the run. Returns its results on the main process, and None on the others.

    At the `deadline`, by `time.monotonic`, it saves and raises `Paused`.
    """
    started = time.monotonic()
    recipe.check()
    folder = RunFolder(recipe)
    recipe = folder.recipe
    args = training_arguments(recipe)
    args.output_dir = str(folder.path)
    is_main = args.process_index == 0
    if not is_main:
        logging.getLogger("modeling_locality").setLevel(logging.ERROR)
    folder.require_usable()
    if recipe["license"] and (args.push_to_hub or not folder.holds_work):
        require_license(recipe["license"])
    with folder.output.locked() if is_main and not folder.is_finished else nullcontext():
        if folder.is_finished:
            logger.warning(f"{folder.path} holds this run, finished. Give `--overwrite` to train it again.")
        else:
            announce_device(args.device, precision_name(args), max(args.world_size, args.n_gpu))
            set_seed(args.seed)
            setup = recipe.task.set_up(recipe)
            if recipe.data_version > 1:
                setup.collator.processor.intensity = dataclasses.asdict(setup.data.intensity)
            _train(recipe, args, setup, folder, started, deadline)
    if not is_main:
        return None
    if args.push_to_hub:
        options = {"private": args.hub_private_repo, "revision": args.hub_revision, "license": recipe["license"]}
        commit = push_folder(folder.path, repo_name(args), recipe.task.card, message="End of training", **options)
        logger.info(f"Pushed to {commit.repo_url}")
    return read_record(folder.path / RUN_RESULTS_FILE)


def _describe(recipe: Recipe, args: TrainingArguments, data: Data) -> dict[str, Any]:
    """What the card says about the run, and what must be the same for it to resume."""
    name, model = recipe["data"], recipe["model"]
    is_demo, train = name.startswith("demo:"), data.rows["train"]
    return {
        "recipe": recipe.public_values(),
        "dataset": None if is_demo or is_local_path(name) else name,
        "data_name": name if is_demo else "a local data set",
        "eval_split": data.eval_name,
        "base_model": None if model is None or is_local_path(model) else model,
        "holdout": data.holdout_fraction and {"data": resolved_name(name), "fraction": data.holdout_fraction},
        "data_version": recipe.data_version,
        "license": recipe["license"],
        "precision": precision_name(args),
        "conditions": {
            "processes": args.world_size,
            "total batch size": args.train_batch_size * args.world_size * args.gradient_accumulation_steps,
            "training images": len(train) if isinstance(train, Sized) else None,
            "workers that share the stream": args.dataloader_num_workers if recipe["streaming"] else None,
            "fingerprint of the classes": hashlib.sha256(ascii(data.class_names).encode()).hexdigest()[:12],
        },
    }


def _train(
    recipe: Recipe, args: TrainingArguments, setup: Setup, folder: RunFolder, started: float, deadline: float
) -> None:
    description = _describe(recipe, args, setup.data)
    folder.require_same_conditions(description["conditions"])
    earlier = folder.other_precision(description)
    if earlier:
        logger.warning(
            f"This run was trained in {earlier} and goes on in {description['precision']}, which `bf16: auto` chose "
            "for this machine. Its weights will differ from those of a run that was never stopped."
        )
    if args.n_gpu > 1:
        logger.warning(
            f"One process has {args.n_gpu} GPUs and a batch of {args.train_batch_size}. Prefer `accelerate launch`."
        )
    rows = setup.data.rows
    start_method = args.dataloader_multiprocessing_context or multiprocessing.get_start_method()
    if args.dataloader_num_workers and start_method == "fork" and isinstance(rows["train"], ImageRows):
        rows["train"].fill_cache()
    watched = rows["eval"]
    if recipe["progress_samples"] and not args.load_best_model_at_end:  # a few images must not choose the checkpoint
        watched = sample_of(watched, recipe["progress_samples"])
    locality = None
    if recipe["locality_images"]:
        locality = LocalityCallback(num_images=recipe["locality_images"], scores=[recipe.task.main_score])
    require_optimizer(args, setup.model)
    with blaming_input("Invalid training arguments", ImportError):
        trainer = setup.trainer_class(
            model=setup.model,
            args=args,
            data_collator=setup.collator,
            train_dataset=rows["train"],
            eval_dataset=watched,
            callbacks=[locality] if locality else [],
            **recipe.given(OptimizerOptions),
        )
    trainer.stop_request.deadline = deadline
    trainer.card_section = recipe.task.card
    if recipe["max_minutes"]:
        trainer.limit_time(recipe["max_minutes"], started, recipe.values.get("num_train_epochs"))
    if recipe["early_stopping_patience"]:
        trainer.add_callback(EarlyStopping(recipe["early_stopping_patience"]))
    show_progress(trainer, is_timed=bool(recipe["max_minutes"]))
    trainer.accelerator.wait_for_everyone()  # all have read the folder before the main process changes it
    with trainer.writing("the recipe"):
        if trainer.is_world_process_zero():
            folder.begin(description)
    trained = sum(parameter.numel() for parameter in setup.model.parameters() if parameter.requires_grad)
    logger.info(f"Training {trained:,} parameters in {folder.path}; scoring on {setup.data.eval_name}.")
    results = dict(trainer.train(resume_from_checkpoint=True).metrics)
    results |= final_scores(trainer, rows["eval"])
    results |= {"train_samples": description["conditions"]["training images"], "world_size": args.world_size}
    finish(recipe.task, trainer, locality.result if locality else None, results)


def final_scores(trainer: LocalityTrainer, rows: Rows) -> Json:
    """Return the scores on `rows` of the weights that are kept, with the step and the epoch that they are from."""
    state, best_step = trainer.state, restored_step(trainer.args, trainer.state)
    if best_step is None and rows is trainer.eval_dataset:
        if not (trainer.last_scores and trainer.latest_results()):  # a resumed run has no scores in memory
            trainer.evaluate()
        return trainer.latest_results() | trainer.last_scores
    trainer.evaluate(rows)
    # The log's curves keep to one set of images, and the Trainer would file an earlier step's scores under the last.
    scores = state.log_history.pop() | trainer.last_scores
    if best_step is not None:
        epoch = next(entry["epoch"] for entry in state.log_history if entry["step"] == best_step)
        scores |= {"step": best_step, "epoch": epoch}
    return scores


def _write_report(task: Task, trainer: LocalityTrainer, analysis: Analysis | None, results: Json, folder: Path) -> None:
    assert trainer.last_scorer is not None
    name, config = Path(trainer.args.output_dir).resolve().name, trainer.model.config
    review = trainer.last_scorer.review(config, {key.removeprefix("eval_"): value for key, value in results.items()})
    if analysis is not None:
        analysis.name = name
    if review is not None:
        review.curves = Curves.of(trainer.state.log_history, review.score)
        write_reviews(folder, [(name, review)], [] if analysis is None else analysis_sections([analysis], folder))
    elif analysis is not None:
        write_report([analysis], folder, task.report_sections(results, config))


def finish(task: Task, trainer: LocalityTrainer, analysis: Analysis | None, results: Json) -> None:
    output = OutputFolder(trainer.args.output_dir)
    stage = trainer.empty_stage("the final model")
    with trainer.writing("the final model"):
        trainer.write_final_model(stage)
        if not trainer.is_world_process_zero():
            return
        trainer.state.save_to_json(str(stage / TRAINER_STATE_FILE))
        with OutputFolder(output.path / REPORT_FOLDER).writing("the report") as pages:
            _write_report(task, trainer, analysis, results, pages)
            if analysis is not None:
                shutil.copyfile(pages / HEADS_PLOT_FILE, stage / CARD_PLOT_FILE)
        stage_card(output, stage, task.card, results=results)
        output.take(stage)
        output.discard(stage)
        output.write_record(RUN_RESULTS_FILE, results)  # last, since it marks the run as finished


def is_finished(recipe: Recipe) -> bool:
    """Check a recipe and its folder without training, and say whether the folder holds the finished run."""
    recipe.check()
    folder = RunFolder(recipe)
    if not folder.holds_only_results:
        folder.require_usable()
    return folder.is_finished
