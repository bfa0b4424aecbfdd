"""Writes the report and the model card of a finished run."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..analysis.explored_blocks import select_blocks, take_snapshots
from ..analysis.result import Analysis
from ..backbones.loading import load_pretrained
from ..core import files
from ..core.output_folder import OutputFolder
from ..core.provenance import Provenance
from ..metrics.review import Curves, Review
from .analysis_page import analysis_sections, explorer_section, write_report
from .card import CardSection, stage_card
from .page import Section
from .review_page import write_reviews, write_unscored


def write_run_report(
    output: OutputFolder,
    folder: Path,
    results: dict[str, Any],
    scores: Review | Sequence[Section] | None,
    curves: Curves,
    analysis: Analysis | None,
) -> None:
    """Write a run's `report.html`. Its `scores` are a review, plain sections, or None if nothing was held out."""
    name = folder.resolve().name
    provenance = Provenance.of(folder, results)
    if analysis is not None:
        analysis.name = name
        analysis.provenance = provenance
        # The saved model is read again, because the trained one may be sharded among the processes.
        take_snapshots(analysis, load_pretrained(str(folder)), select_blocks([analysis]))
    with output.writing("the report") as stage:
        if isinstance(scores, Sequence):
            if analysis is not None:
                write_report([analysis], stage, scores)
            return
        opening = [explorer_section([analysis])] if analysis else []
        appendix = analysis_sections([analysis], stage) if analysis else []
        if scores is None:
            write_unscored(stage, name, provenance, curves.training_loss, appendix, opening)
        else:
            scores.curves = curves
            scores.provenance = provenance
            write_reviews(stage, [(name, scores)], appendix, opening)


def write_run_card(output: OutputFolder, section: CardSection, results: dict[str, Any], has_plot: bool) -> None:
    """Write the card of the model in a run's folder, with the report's plot of its heads if there is one."""
    with output.writing("the model card") as stage:
        shutil.copyfile(output.path / files.CONFIG_FILE, stage / files.CONFIG_FILE)  # the card describes it
        if has_plot:
            shutil.copyfile(output.path / files.REPORT_FOLDER / files.HEADS_PLOT_FILE, stage / files.CARD_PLOT_FILE)
        stage_card(output, stage, section, results=results)
