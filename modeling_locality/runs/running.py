"""One run, from a recipe to a finished folder."""

import dataclasses
import hashlib
import logging
import math
import multiprocessing
import time
from collections.abc import Sized
from contextlib import nullcontext
from typing import Any

from transformers import TrainingArguments, set_seed

from ..core.devices import announce_device
from ..core.errors import blaming_input
from ..core.files import RUN_RESULTS_FILE
from ..core.locations import is_local_path, resolved_name
from ..core.storage import read_record
from ..data.loading import Data
from ..data.rows import ImageRows, sample_of
from ..hub.licenses import require_license
from ..hub.upload import push_folder
from ..recipes.arguments import precision_name, training_arguments
from ..recipes.recipe import Recipe
from ..recipes.trainer_checks import require_optimizer
from ..tasks.task import Setup
from ..trainer.early_stopping import EarlyStopping
from ..trainer.locality_callback import LocalityCallback
from ..trainer.optimizers import OptimizerOptions
from ..trainer.progress import show_progress
from ..trainer.publishing import repo_name
from .finishing import final_scores, finish
from .folder import RunFolder

logger = logging.getLogger(__name__)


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
