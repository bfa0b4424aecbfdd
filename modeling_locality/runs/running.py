"""One run, from a recipe to a finished folder."""

import dataclasses
import hashlib
import logging
import multiprocessing
import shutil
from collections.abc import Sized
from contextlib import nullcontext
from typing import Any

from transformers import TrainingArguments, set_seed

from ..core.devices import announce_device
from ..core.errors import blaming_input
from ..core.files import CARD_PLOT_FILE, HEADS_PLOT_FILE, RUN_RESULTS_FILE, TRAINER_STATE_FILE
from ..core.locations import is_local_path, resolved_name
from ..core.output_folder import OutputFolder
from ..core.storage import Json, read_record
from ..data.loading import Data
from ..data.rows import ImageRows
from ..hub.licenses import require_license
from ..hub.upload import push_folder
from ..recipes.arguments import precision_name, training_arguments
from ..recipes.recipe import Recipe
from ..recipes.trainer_checks import require_optimizer
from ..reports.analysis_page import write_report
from ..reports.card import stage_card
from ..tasks.task import Setup, Task
from ..trainer.checkpoints import restored_step
from ..trainer.locality_callback import LocalityCallback
from ..trainer.optimizers import OptimizerOptions
from ..trainer.progress import show_progress
from ..trainer.publishing import repo_name
from ..trainer.trainer import LocalityTrainer
from .folder import RunFolder

logger = logging.getLogger(__name__)


def run_recipe(recipe: Recipe) -> dict[str, Any] | None:
    """Start, resume or skip the run. Returns its results on the main process, and None on the others."""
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
            _train(recipe, args, setup, folder)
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


def _train(recipe: Recipe, args: TrainingArguments, setup: Setup, folder: RunFolder) -> None:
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
            eval_dataset=rows["eval"],
            callbacks=[locality] if locality else [],
            **recipe.given(OptimizerOptions),
        )
    trainer.card_section = recipe.task.card
    show_progress(trainer)
    trainer.accelerator.wait_for_everyone()  # all have read the folder before the main process changes it
    with trainer.writing("the recipe"):
        if trainer.is_world_process_zero():
            folder.begin(description)
    trained = sum(parameter.numel() for parameter in setup.model.parameters() if parameter.requires_grad)
    logger.info(f"Training {trained:,} parameters in {folder.path}; scoring on {setup.data.eval_name}.")
    results = dict(trainer.train(resume_from_checkpoint=True).metrics)
    results |= _final_scores(trainer)
    results |= {"train_samples": description["conditions"]["training images"], "world_size": args.world_size}
    _finish(recipe.task, trainer, locality, results, folder.report)


def _final_scores(trainer: LocalityTrainer) -> Json:
    """Return the scores of the weights that are kept, with the step and the epoch that they are from."""
    state, best_step = trainer.state, restored_step(trainer.args, trainer.state)
    if best_step is None:
        if not (trainer.last_scores and trainer.latest_results()):  # a resumed run has no scores in memory
            trainer.evaluate()
        return trainer.latest_results() | trainer.last_scores
    trainer.evaluate()
    scores = state.log_history.pop()  # the Trainer has filed them under the last step
    epoch = next(entry["epoch"] for entry in state.log_history if entry["step"] == best_step)
    return scores | trainer.last_scores | {"step": best_step, "epoch": epoch}


def _finish(
    task: Task, trainer: LocalityTrainer, locality: LocalityCallback | None, results: Json, report: OutputFolder
) -> None:
    output = OutputFolder(trainer.args.output_dir)
    stage = trainer.empty_stage("the final model")
    with trainer.writing("the final model"):
        trainer.write_final_model(stage)
        if not trainer.is_world_process_zero():
            return
        trainer.state.save_to_json(str(stage / TRAINER_STATE_FILE))
        if locality and locality.result:
            locality.result.name = output.path.resolve().name
            with report.writing("the report") as pages:
                write_report([locality.result], pages, task.report_sections(results, trainer.model.config))
                shutil.copyfile(pages / HEADS_PLOT_FILE, stage / CARD_PLOT_FILE)
        stage_card(output, stage, task.card, results=results)
        output.take(stage)
        output.discard(stage)
        output.write_record(RUN_RESULTS_FILE, results)  # last, since it marks the run as finished
