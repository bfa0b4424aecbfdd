"""A study's tables, from its runs' small result files alone."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..analysis.result import HISTORY_FILE
from ..hub.card import RESULTS_FILE, markdown_text
from ..storage import read_record, write_csv, write_text
from .study_plan import Condition, Study

SCORES = ("accuracy", "mean_iou", "knn_accuracy")
_METRICS = (*SCORES, "min_mad", "max_outlier_fraction")

Table = list[list[str]]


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
        return {
            seed: found[key] for seed, found in self.results.items() if found.get(key := f"eval_{metric}") is not None
        }

    def estimate(self, metric: str) -> Estimate:
        return Estimate.of(list(self.values(metric).values()))


def read_outcomes(study: Study, root: Path) -> list[Outcome]:
    outcomes = []
    for condition in study.conditions:
        folders = {seed: study.folder(root, condition, seed) for seed in condition.seeds}
        results = {
            seed: read_record(path) for seed, folder in folders.items() if (path := folder / RESULTS_FILE).exists()
        }
        histories = {
            seed: read_record(path)["evaluations"]
            for seed in results
            if (path := folders[seed] / HISTORY_FILE).exists()
        }
        outcomes.append(Outcome(condition, results, histories))
    return outcomes


def measured(outcomes: Sequence[Outcome]) -> list[str]:
    return [metric for metric in _METRICS if any(outcome.values(metric) for outcome in outcomes)]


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
            pairs = [
                (values, by_levels[twin])
                for levels, values in by_levels.items()
                if (factor, first) in levels and (twin := levels - {(factor, first)} | {(factor, other)}) in by_levels
            ]
            seeds = sorted(set.intersection(*(set(values) for pair in pairs for values in pair))) if pairs else []
            per_seed = [statistics.fmean(after[seed] - before[seed] for before, after in pairs) for seed in seeds]
            effects[factor, first, other] = Estimate.of(per_seed), len(seeds)
    return effects


def write_tables(outcomes: Sequence[Outcome], root: Path) -> tuple[Table, Table]:
    """Write `summary.csv`, `effects.csv` and `summary.md`, and return the two tables as text."""
    metrics = measured(outcomes)
    columns = [f"{metric}_{part}" for metric in metrics for part in Estimate._fields]
    factors = list(dict.fromkeys(factor for outcome in outcomes for factor in outcome.condition.levels))
    write_csv(
        root / "summary.csv",
        ("condition", *factors, "seeds", *columns, "published"),
        (
            (
                outcome.condition.name,
                *(outcome.condition.levels.get(factor) for factor in factors),
                len(outcome.results),
                *(part for metric in metrics for part in outcome.estimate(metric)),
                outcome.condition.published,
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
    write_csv(root / "effects.csv", ("factor", "from", "to", "seeds", *columns), rows)
    effects = [
        ["{}: {} to {}".format(*change), str(seeds), *(each.text("+") for each in found)]
        for change, seeds, found in changes
    ]
    effects = [["Main effect", "Seeds", *metrics], *effects] if effects else []

    write_text(root / "summary.md", "\n".join(markdown_table(table) for table in (summary, effects) if table))
    return summary, effects


def markdown_table(table: Table) -> str:
    lines = [[markdown_text(cell).replace("&#177;", "±") for cell in row] for row in table]
    lines.insert(1, ["---"] * len(table[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
