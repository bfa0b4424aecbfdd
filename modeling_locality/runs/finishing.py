"""The end of a run: its final scores, and the model, report and card that go with them."""

import shutil
from pathlib import Path

from ..analysis.figures import Analysis
from ..core.files import CARD_PLOT_FILE, HEADS_PLOT_FILE, REPORT_FOLDER, RUN_RESULTS_FILE, TRAINER_STATE_FILE
from ..core.output_folder import OutputFolder
from ..core.storage import Json
from ..data.rows import Rows
from ..reports.analysis_page import analysis_sections, write_report
from ..reports.card import stage_card
from ..reports.review import Curves
from ..reports.review_page import write_reviews
from ..tasks.task import Task
from ..trainer.checkpoints import restored_step
from ..trainer.trainer import LocalityTrainer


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
