"""A study's tables, from its runs' small result files alone."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...core.files import EFFECTS_FILE, HISTORY_FILE, RUN_RESULTS_FILE, SUMMARY_CSV_FILE, SUMMARY_MARKDOWN_FILE
from ...core.storage import read_record, write_csv, write_text
from ...metrics.locality_accumulator import LOWEST_HEAD_FIGURES
from ...metrics.titles import LOCALITY_TITLES, LOWEST_HEAD_TITLES
from ...reports.markdown import markdown_table
from ...tasks.registry import TASKS
from .plan import Condition, Study

Table = list[list[str]]


class Tables(NamedTuple):
    summary: Table
    effects: Table
    lowest_heads: Table


class Estimate(NamedTuple):
    """The mean over seeds and their sample standard deviation, which one seed does not have."""

    mean: float | None
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        return cls(statistics.fmean(values) if values else None, statistics.stdev(values) if values[1:] else None)

    def text(self, sign: str = "") -> str:
        return (
            "" if self.mean is None else f"{self.mean:{sign}.4f}" + ("" if self.std is None else f" ± {self.std:.4f}")
        )


@dataclass
class Outcome:
    """One condition's finished runs, by seed."""

    condition: Condition
    results: dict[int, dict[str, Any]]
    histories: dict[int, list[dict[str, Any]]]

    def values(self, metric: str) -> dict[int, float]:
        key = f"eval_{metric}"
        return {seed: found[key] for seed, found in self.results.items() if found.get(key) is not None}

    def estimate(self, metric: str) -> Estimate:
        return Estimate.of(list(self.values(metric).values()))


def read_outcomes(study: Study, root: Path) -> list[Outcome]:
    outcomes = []
    for condition in study.conditions:
        outcome = Outcome(condition, {}, {})
        for seed in condition.seeds:
            folder = study.folder(root, condition, seed)
            if not (folder / RUN_RESULTS_FILE).exists():
                continue
            outcome.results[seed] = read_record(folder / RUN_RESULTS_FILE)
            if (folder / HISTORY_FILE).exists():
                outcome.histories[seed] = read_record(folder / HISTORY_FILE)["evaluations"]
        outcomes.append(outcome)
    return outcomes


def main_scores() -> list[str]:
    return list(dict.fromkeys(task.main_score for task in TASKS.values()))


def measured(outcomes: Sequence[Outcome]) -> list[str]:
    metrics = (*main_scores(), *LOCALITY_TITLES)
    return [metric for metric in metrics if _is_measured(outcomes, metric)]


def _is_measured(outcomes: Sequence[Outcome], metric: str) -> bool:
    return any(outcome.values(metric) for outcome in outcomes)


def _columns(metrics: Sequence[str]) -> list[str]:
    return [f"{metric}_{part}" for metric in metrics for part in Estimate._fields]


def _lowest_heads(outcomes: Sequence[Outcome]) -> Table:
    rows = [[each.condition.name, *(each.estimate(name).text() for name in LOWEST_HEAD_FIGURES)] for each in outcomes]
    return [["Condition", *LOWEST_HEAD_TITLES], *rows]


def main_effects(outcomes: Sequence[Outcome], metric: str) -> dict[tuple[str, str, str], tuple[Estimate, int]]:
    """(factor, first level, other level) -> the change in `metric`, and the number of seeds behind it.

    For one seed, it is the mean difference over pairs of conditions that differ in that factor alone. A seed counts
    only when all those runs are finished, so that a missing run cannot pass for an effect.
    """
    by_levels = {frozenset(outcome.condition.levels.items()): outcome.values(metric) for outcome in outcomes}
    every = [pair for outcome in outcomes for pair in outcome.condition.levels.items()]
    effects = {}
    for factor in dict(every):
        first, *others = dict.fromkeys(level for name, level in every if name == factor)
        for other in others:
            pairs = []
            for levels, values in by_levels.items():
                twin = levels - {(factor, first)} | {(factor, other)}
                if (factor, first) in levels and twin in by_levels:
                    pairs.append((values, by_levels[twin]))
            seeds = sorted(set.intersection(*(set(values) for pair in pairs for values in pair))) if pairs else []
            per_seed = [statistics.fmean(after[seed] - before[seed] for before, after in pairs) for seed in seeds]
            effects[factor, first, other] = Estimate.of(per_seed), len(seeds)
    return effects


def write_tables(outcomes: Sequence[Outcome], root: Path) -> Tables:
    """Write `summary.csv`, `effects.csv` and `summary.md`, and return the tables as text."""
    metrics = measured(outcomes)
    details = [name for name in LOWEST_HEAD_FIGURES if name not in metrics and _is_measured(outcomes, name)]
    factors = list(dict.fromkeys(factor for outcome in outcomes for factor in outcome.condition.levels))
    write_csv(
        root / SUMMARY_CSV_FILE,
        ("condition", *factors, "seeds", *_columns(metrics), "published", *_columns(details)),
        (
            (
                outcome.condition.name,
                *(outcome.condition.levels.get(factor) for factor in factors),
                len(outcome.results),
                *(part for metric in metrics for part in outcome.estimate(metric)),
                outcome.condition.published,
                *(part for metric in details for part in outcome.estimate(metric)),
            )
            for outcome in outcomes
        ),
    )
    summary = [["Condition", "Seeds", *metrics, "Published (not ours)"]]
    for outcome in outcomes:
        figures = (outcome.estimate(metric).text() for metric in metrics)
        summary.append([outcome.condition.name, str(len(outcome.results)), *figures, outcome.condition.published])

    by_metric = [main_effects(outcomes, metric) for metric in metrics]
    changes = [
        (change, by_metric[0][change][1], [each[change][0] for each in by_metric])
        for change in next(iter(by_metric), ())
    ]
    rows = ((*change, seeds, *(part for estimate in found for part in estimate)) for change, seeds, found in changes)
    write_csv(root / EFFECTS_FILE, ("factor", "from", "to", "seeds", *_columns(metrics)), rows)
    effects = [
        ["{}: {} to {}".format(*change), str(seeds), *(each.text("+") for each in found)]
        for change, seeds, found in changes
    ]
    effects = [["Main effect", "Seeds", *metrics], *effects] if effects else []

    tables = Tables(summary, effects, _lowest_heads(outcomes) if details else [])
    write_text(root / SUMMARY_MARKDOWN_FILE, "\n".join(markdown_table(table) for table in tables if table))
    return tables
