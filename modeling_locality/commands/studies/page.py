"""Writes a study's `report.html`, with the same plots and template as an analysis report."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ...reports import plots
from ...reports.page import Section, write_page
from .plan import Study
from .tables import Outcome, Tables, differences, main_scores, measured


def _heads_of_all_seeds(outcome: Outcome, metric: str) -> list[list[float]]:
    """Return, for each block, the final value of `metric` for every head of every seed."""
    per_seed = [history[-1][metric] for history in outcome.histories.values()]
    return [list(chain.from_iterable(block)) for block in zip(*per_seed, strict=True)]


def _plot_planes(outcomes: Sequence[Outcome]) -> Figure | None:
    """Plot each condition's heads in the MAD-entropy plane."""
    summaries = {}
    for outcome in outcomes:
        if outcome.histories:
            summaries[outcome.condition.name] = {
                name: _heads_of_all_seeds(outcome, name) for name in ("mad", "entropy")
            }
    return plots.plane(summaries, min(len(summaries), 3)) if summaries else None


def _plot_min_mad(outcomes: Sequence[Outcome], score: str | None) -> Figure | None:
    """Plot each run's `score` against its final `min_mad`. Without a score, plot `min_mad` during training."""
    if not any(outcome.histories for outcome in outcomes):
        return None
    figure = Figure(figsize=(4.2, 3 + 0.2 * len(outcomes)), layout="constrained")
    axis = figure.subplots()
    handles = {}
    for index, outcome in enumerate(outcomes):
        style: dict[str, Any] = {"color": f"C{index}", "marker": "os^D"[index // 10 % 4]}  # there are ten colours
        for seed, history in outcome.histories.items():
            if score is None:
                steps = [entry["step"] for entry in history]
                values = [entry["min_mad"] for entry in history]
                [handles[outcome.condition.name]] = axis.plot(steps, values, markersize=3, **style)
            elif seed in outcome.values(score):
                point = (outcome.values("min_mad")[seed], outcome.values(score)[seed])
                [handles[outcome.condition.name]] = axis.plot(*point, linestyle="", **style)
    axis.set(xlabel="min_mad" if score else "Training step", ylabel=score or "min_mad")
    # The MAD axis starts at 0, so that small differences look small.
    axis.update_datalim([(0, 0)], updatex=score is not None, updatey=score is None)
    axis.autoscale_view()
    names = [plots.short(name, 50) for name in handles]
    figure.legend(handles.values(), names, loc="outside lower left")
    return figure


def _training_section(outcomes: Sequence[Outcome]) -> Section:
    """Say how each condition was trained. Conditions that are alike in that share a line."""
    names = defaultdict(list)
    for outcome in outcomes:
        if outcome.provenance:
            names[str(outcome.provenance)].append(outcome.condition.name)
    return Section("Training", points=[f"{'; '.join(conditions)}: {text}" for text, conditions in names.items()])


def write_study_report(study: Study, outcomes: Sequence[Outcome], tables: Tables, root: Path) -> Path:
    score = next(iter(measured(outcomes, main_scores())), None)
    planes = plots.picture(root, "planes", lambda: _plot_planes(outcomes))
    scores = plots.picture(root, "score", lambda: _plot_min_mad(outcomes, score)) if score else []
    curves = plots.picture(root, "min_mad", lambda: _plot_min_mad(outcomes, None))
    summary_text = "Each figure is the mean over seeds, with the standard deviation. Scores are fractions."
    differences_text = "The intervals cover the variation between seeds, which is pooled over all conditions."
    effects_text = "A main effect is the mean change between conditions that differ in only that factor."
    heads_text = (
        "The lowest MAD of any head is given with attention renormalised over the patches, and without. Beside each "
        "is the share of that head's attention on the patch itself, and on CLS and registers."
    )
    sections = [
        _training_section(outcomes),
        Section("Conditions", summary_text, table=tables.summary),
        Section("Differences", differences_text, table=differences(outcomes)),
        Section("Main effects", effects_text, table=tables.effects),
        Section("The most local heads", heads_text, table=tables.lowest_heads),
        Section("The MAD-entropy plane", "Each dot is one head of one seed, at the end of training.", planes),
        Section("Score against locality", "Each dot is a run.", scores),
        Section("Locality during training", "Each line is a run.", curves),
    ]
    finished = sum(len(outcome.results) for outcome in outcomes)
    total = sum(len(condition.seeds) for condition in study.conditions)
    seeds = ", ".join(map(str, study.seeds))
    opening = f"{finished} of {total} runs are finished: {len(outcomes)} conditions with seeds {seeds}."
    notices = []
    if any(len(outcome.results) == 1 for outcome in outcomes):
        notices.append("With one seed there is no standard deviation, and a difference may be chance.")
    return write_page(root, "Study", [(study.name, opening)], notices, sections)
