"""The end of a run: its final scores, and the files that report them."""

import logging
from typing import Any

from ..core import files
from ..core.output_folder import OutputFolder
from ..data.inputs import Images
from ..metrics.review import Curves, Review
from ..reports.page import Section
from ..reports.run_report import write_run_card, write_run_report
from ..tasks.task import Setup, Task
from ..training.checkpoints import restored_step
from ..training.locality_callback import LocalityCallback
from ..training.trainer import LocalityTrainer
from .run_folder import RunFolder

logger = logging.getLogger(__name__)

Results = dict[str, Any]  # the Trainer's metrics by name, as `all_results.json` holds them


def final_results(trainer: LocalityTrainer, setup: Setup, locality: LocalityCallback) -> Results:
    """Score the trained model. If nothing was held out, only measure its locality on some training images."""
    rows = setup.data.rows
    results = _final_scores(trainer, setup) if "eval" in rows else {"step": trainer.state.global_step}
    if "eval" not in rows and locality.num_images:
        images = Images(rows["train"], "a sample of the training images", locality.num_images)
        locality.result = locality.measure(trainer.model, trainer.processing_class, images)
    available = setup.data.num_trained
    used = setup.count_used_images(trainer.state) if setup.count_used_images else available
    if used != available:
        logger.warning(f"The run ended when it had used {used} of the {available} training images. Run it for longer.")
    return results | {"train_samples": used, "world_size": trainer.args.world_size}


def _final_scores(trainer: LocalityTrainer, setup: Setup) -> Results:
    """Score the kept weights on all evaluation rows. The result also has the step and the epoch that they come from."""
    rows = setup.data.rows["eval"]
    history = trainer.state.log_history
    best_step = restored_step(trainer.args, trainer.state)
    scored_subsets = rows is not trainer.eval_dataset or trainer.cut_evaluations_short()
    if best_step is None and not scored_subsets and not setup.finish:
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


def write_results(
    task: Task, trainer: LocalityTrainer, setup: Setup, locality: LocalityCallback, results: Results, folder: RunFolder
) -> None:
    """Write the report, the Trainer's log, the model card and the scores."""
    config = trainer.model.config
    scores: Review | list[Section] | None = None
    if trainer.last_scorer is not None:
        review = trainer.last_scorer.review(config, {key.removeprefix("eval_"): results[key] for key in results})
        if review:  # The saved model is read again, because the trained one may be sharded among the processes.
            task.add_pictures(review, folder.path, setup.collator.processor)
        scores = review or task.report_sections(results, config)
    curves = Curves.of(trainer.state.log_history, task.main_score)
    write_run_report(folder.report, folder.path, results, scores, curves, locality.result)

    output = OutputFolder(folder.path)  # it reads the record again, which the Trainer has added to
    with output.writing("the training log") as stage:
        trainer.state.save_to_json(str(stage / files.TRAINER_STATE_FILE))
    write_run_card(output, task.card, results, has_plot=locality.result is not None)
    output.write_record(files.RUN_RESULTS_FILE, results)  # last, because it marks the run as finished
