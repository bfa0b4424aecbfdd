"""A study's `report.html`, on the analysis report's plots and template."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ...reports import plots
from ...reports.page import picture, write_page
from ...reports.section import Section
from .plan import Study
from .tables import Outcome, Tables, main_scores, measured


def _planes(outcomes: Sequence[Outcome]) -> Figure | None:
    shown = [outcome for outcome in outcomes if outcome.histories]
    if not shown:
        return None
    rows = math.ceil(len(shown) / 4)
    names = [outcome.condition.name for outcome in shown]
    figure, axes = plots.panels(names, rows, math.ceil(len(shown) / rows), sharex=True, sharey=True)
    finals = [[history[-1] for history in outcome.histories.values()] for outcome in shown]
    pooled = [
        {
            name: [[v for heads in block for v in heads] for block in zip(*(run[name] for run in runs), strict=True)]
            for name in ("mad", "entropy")
        }
        for runs in finals
    ]
    plots.draw_plane(figure, axes, pooled)
    return figure


def _by_condition(outcomes: Sequence[Outcome], score: str | None) -> Figure | None:
    """The score against the final `min_mad`, or with no score `min_mad` over training."""
    if not any(outcome.histories for outcome in outcomes):
        return None
    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    axis, handles = figure.subplots(), {}
    for index, outcome in enumerate(outcomes):
        style: dict[str, Any] = {"color": f"C{index}", "marker": "os^D"[index // 10 % 4]}
        for seed, history in outcome.histories.items():
            if score is None:
                steps, values = ([entry[name] for entry in history] for name in ("step", "min_mad"))
                (handles[outcome.condition.name],) = axis.plot(steps, values, markersize=3, **style)
            elif seed in outcome.values(score):
                point = outcome.values("min_mad")[seed], outcome.values(score)[seed]
                (handles[outcome.condition.name],) = axis.plot(*point, linestyle="", **style)
    axis.set(xlabel="min_mad" if score else "Training step", ylabel=score or "min_mad")
    # From 0, so that small differences in MAD look small.
    axis.update_datalim([(0, 0)], updatex=score is not None, updatey=score is None)
    axis.autoscale_view()
    names = [plots.short(name, 50) for name in handles]
    figure.legend(handles.values(), names, loc="outside right upper", frameon=True)
    return figure


def write_study_report(study: Study, outcomes: Sequence[Outcome], tables: Tables, root: Path) -> Path:
    finished = sum(len(outcome.results) for outcome in outcomes)
    total = sum(len(condition.seeds) for condition in study.conditions)
    score = next((metric for metric in measured(outcomes) if metric in main_scores()), None)
    spread = "With one seed there is no spread, and a difference may be chance."
    sections = [
        Section(
            "Conditions",
            "The mean over seeds, with their standard deviation. Scores are fractions.",
            table=tables.summary,
        ),
        Section(
            "Main effects",
            "The mean change between conditions that differ in one factor alone, with its spread over seeds.",
            table=tables.effects,
        ),
        Section(
            "The most local heads",
            "The lowest MAD, with attention renormalised over the patches and without. Beside each is the share of "
            "that head's attention on the patch itself, and on CLS and registers.",
            table=tables.lowest_heads,
        ),
        Section(
            "The MAD-entropy plane",
            "Every head of every seed, at the end.",
            picture(root, "planes", lambda: _planes(outcomes)),
        ),
        Section(
            "Score against locality",
            "Each dot is a run.",
            picture(root, "score", lambda: _by_condition(outcomes, score)) if score else [],
        ),
        Section(
            "Locality during training",
            "Each line is a run.",
            picture(root, "min_mad", lambda: _by_condition(outcomes, None)),
        ),
    ]
    seeds = ", ".join(map(str, study.seeds))
    opening = f"{finished} of {total} runs are finished: {len(outcomes)} conditions with seeds {seeds}."
    notices = [spread] if any(len(outcome.results) == 1 for outcome in outcomes) else []
    return write_page(root, "Study", [(study.name, opening)], notices, sections)
