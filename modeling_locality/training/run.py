"""One run, from a recipe to a finished folder."""

import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Sized
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import AutoConfig, TrainingArguments, set_seed

from ..data.loading import Data
from ..data.rows import ImageRows
from ..data.sources import resolved_name
from ..errors import UserError, as_user_error
from ..hub.card import PLOT_FILE, RESULTS_FILE, write_card
from ..hub.push import push_folder
from ..storage import read_record, write_record
from .callback import LocalityCallback
from .keys import TASK_OWNERS, RunOptions
from .optimizers import OptimizerOptions
from .recipe import Recipe, is_local_path
from .run_folder import REPORT_FOLDER, RunFolder
from .tasks import SET_UP, Setup
from .trainer import LocalityTrainer

logger = logging.getLogger(__name__)


def check_recipe(recipe: Recipe) -> None:
    """Refuse bad values before the data, which can take minutes, is read."""
    for owner in (RunOptions, OptimizerOptions, *TASK_OWNERS[recipe["task"]]):
        supplied = {"num_labels": 2, "image_processor": None}
        needed = {field.name: supplied[field.name] for field in dataclasses.fields(owner) if field.name in supplied}
        owner(**needed, **recipe.given(owner))
    recipe.data_options()
    if recipe["model"] == "" or (recipe["model"] is None and recipe["trainable"] != "all"):
        raise UserError("This recipe starts from a trained checkpoint. Give `--model` a Hub id or a folder.")
    if recipe["model"] is None:
        with as_user_error("Invalid model options"):
            AutoConfig.for_model(recipe["model_type"], **recipe.given("config"))


def run_recipe(recipe: Recipe) -> dict[str, Any] | None:
    """Start, resume or skip the run. Returns its results on the main process, and None on the others."""
    check_recipe(recipe)
    folder = RunFolder(recipe)
    args = recipe.training_arguments()
    args.output_dir = str(folder.path)
    is_main = args.process_index == 0
    if not is_main:
        logging.getLogger("modeling_locality").setLevel(logging.ERROR)
    folder.require_usable()
    if folder.is_finished:
        logger.warning(f"{folder.path} holds this run, finished. Give `--overwrite` to train it again.")
    else:
        set_seed(args.seed)
        setup = SET_UP[recipe["task"]](recipe)
        with folder.locked() if is_main else nullcontext():
            _train(recipe, args, setup, folder)
    if not is_main:
        return None
    if args.push_to_hub:
        repo_id = args.hub_model_id or folder.path.resolve().name
        options = {"private": args.hub_private_repo, "revision": args.hub_revision, "license": recipe["license"]}
        logger.info(f"Pushed to {push_folder(folder.path, repo_id, message='End of training', **options).repo_url}")
    return read_record(folder.path / RESULTS_FILE)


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
        "license": recipe["license"],
        "precision": "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32",
        "conditions": {
            "processes": args.world_size,
            "total batch size": args.train_batch_size * args.world_size * args.gradient_accumulation_steps,
            "training images": len(train) if isinstance(train, Sized) else None,
            "fingerprint of the classes": hashlib.sha256(ascii(data.class_names).encode()).hexdigest()[:12],
        },
    }


def _train(recipe: Recipe, args: TrainingArguments, setup: Setup, folder: RunFolder) -> None:
    description = _describe(recipe, args, setup.data)
    folder.require_same_conditions(description["conditions"])
    if earlier := folder.other_precision(description):
        logger.warning(
            f"This run was trained in {earlier} and goes on in {description['precision']}, which `bf16: auto` chose "
            "for this machine. Its weights will differ from those of a run that was never stopped."
        )
    if args.n_gpu > 1:
        logger.warning(
            f"One process has {args.n_gpu} GPUs and a batch of {args.train_batch_size}. Prefer `accelerate launch`."
        )
    rows = setup.data.rows
    if args.dataloader_num_workers and isinstance(rows["train"], ImageRows):
        rows["train"].fill_cache()
    locality = LocalityCallback(num_images=recipe["locality_images"]) if recipe["locality_images"] else None
    with as_user_error("Invalid training arguments", ImportError):
        trainer = setup.trainer_class(
            model=setup.model,
            args=args,
            data_collator=setup.collator,
            train_dataset=rows["train"],
            eval_dataset=rows["eval"],
            callbacks=[locality] if locality else [],
            **recipe.given(OptimizerOptions),
        )
    trainer.accelerator.wait_for_everyone()  # all have read the folder before the main process changes it
    with trainer._writing("the recipe"):
        if trainer.is_world_process_zero():
            folder.begin(description)
    trained = sum(parameter.numel() for parameter in setup.model.parameters() if parameter.requires_grad)
    logger.info(f"Training {trained:,} parameters in {folder.path}; scoring on {setup.data.eval_name}.")
    results = dict(trainer.train(resume_from_checkpoint=True).metrics)
    # A resumed run has no scores in memory, and the best model may not be the one that was scored last.
    if not (trainer._last_scores and trainer._latest_results()) or args.load_best_model_at_end:
        trainer.evaluate()
    results |= trainer._latest_results() | trainer._last_scores
    results |= {"train_samples": description["conditions"]["training images"], "world_size": args.world_size}
    _finish(trainer, locality, folder.path, results)


def _finish(trainer: LocalityTrainer, locality: LocalityCallback | None, folder: Path, results: dict[str, Any]) -> None:
    with trainer._writing("the final model"):
        trainer._save_final_model()
        if trainer.is_world_process_zero():
            trainer.save_state()
            if locality and locality.result:
                locality.result.name = folder.resolve().name
                locality.result.save(folder / REPORT_FOLDER)
                shutil.copyfile(folder / REPORT_FOLDER / "mad_and_entropy.png", folder / PLOT_FILE)
            write_card(folder, results=results)
            write_record(folder / RESULTS_FILE, results)  # last, since it marks the run as finished
