"""Builds a study's tables. It needs only the small result files of the runs, and not their weights."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ...core.files import EFFECTS_FILE, HISTORY_FILE, RUN_RESULTS_FILE, SUMMARY_CSV_FILE, SUMMARY_MARKDOWN_FILE
from ...core.provenance import Provenance
from ...core.storage import read_record, write_csv, write_text
from ...metrics.locality_accumulator import LOCALITY_TITLES, LOWEST_HEAD_FIGURES, LOWEST_HEAD_TITLES
from ...reports.formatting import markdown_table
from ...tasks.registry import TASKS
from .plan import Condition, Study, scores_file

Table = list[list[str]]
PROTOCOL_SCORES = ("accuracy", "mean_iou", "single_mean_iou", "corloc")


class Tables(NamedTuple):
    summary: Table
    effects: Table
    lowest_heads: Table


class Estimate(NamedTuple):
    """The mean over seeds, and the sample standard deviation if there are at least two."""

    mean: float | None
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if not values:
            return cls(None, None)
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def text(self, sign: str = "") -> str:
        if self.mean is None:
            return ""
        if self.std is None:
            return f"{self.mean:{sign}.4f}"
        return f"{self.mean:{sign}.4f} ± {self.std:.4f}"


@dataclass
class Outcome:
    """The final scores and the locality histories of one condition's finished runs, by seed."""

    condition: Condition
    results: dict[int, dict[str, float]] = field(default_factory=dict)
    histories: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    protocol_metrics: list[str] = field(default_factory=list)
    provenance: Provenance | None = None  # of the first run whose folder is whole

    def add_protocol_scores(self, seed: int, record: dict[str, Any]) -> None:
        """Add the scores of a `results.json`, under names such as `collage_mean_iou`."""
        scores = {f"{record['protocol']}_{name}": record[name] for name in PROTOCOL_SCORES if name in record}
        self.results[seed] |= {f"eval_{name}": score for name, score in scores.items()}
        self.protocol_metrics = list(scores)

    def values(self, metric: str) -> dict[int, float]:
        key = f"eval_{metric}"
        return {seed: scores[key] for seed, scores in self.results.items() if scores.get(key) is not None}

    def estimates(self, metrics: Sequence[str]) -> list[Estimate]:
        return [Estimate.of(list(self.values(metric).values())) for metric in metrics]


def read_outcomes(study: Study, root: Path) -> list[Outcome]:
    outcomes = [Outcome(condition) for condition in study.conditions]
    for outcome in outcomes:
        for seed in outcome.condition.seeds:
            folder = study.folder(root, outcome.condition, seed)
            outcome.provenance = outcome.provenance or Provenance.find(str(folder))
            if (folder / RUN_RESULTS_FILE).exists():
                outcome.results[seed] = read_record(folder / RUN_RESULTS_FILE)
                if study.evaluation and scores_file(folder, study.evaluation).exists():
                    outcome.add_protocol_scores(seed, read_record(scores_file(folder, study.evaluation)))
                if (folder / HISTORY_FILE).exists():
                    outcome.histories[seed] = read_record(folder / HISTORY_FILE)["evaluations"]
    return outcomes


def main_scores() -> list[str]:
    return list(dict.fromkeys(task.main_score for task in TASKS.values()))


def measured(outcomes: Sequence[Outcome], metrics: Sequence[str]) -> list[str]:
    """Return those of `metrics` that at least one run has."""
    return [metric for metric in metrics if any(outcome.values(metric) for outcome in outcomes)]


def _table_metrics(outcomes: Sequence[Outcome]) -> list[str]:
    of_protocol = max((outcome.protocol_metrics for outcome in outcomes), key=len)
    return measured(outcomes, [*main_scores(), *of_protocol, *LOCALITY_TITLES])


def difference(outcomes: Sequence[Outcome], other: Outcome, metric: str) -> tuple[float, float] | None:
    """Return the mean of `other` minus that of the first condition, and half the width of its 95% interval.

    The interval is Student's, with the variance between seeds pooled over all conditions. So a condition with one
    seed has one too, as long as some other condition has several.
    """
    from scipy.stats import t  # scipy is slow to import

    squares = 0.0
    degrees = 0
    for outcome in outcomes:
        values = outcome.values(metric).values()
        if len(values) > 1:
            squares += statistics.variance(values) * (len(values) - 1)
            degrees += len(values) - 1
    before = outcomes[0].values(metric).values()
    after = other.values(metric).values()
    if not (degrees and before and after):
        return None
    error = math.sqrt(squares / degrees * (1 / len(before) + 1 / len(after)))
    return statistics.fmean(after) - statistics.fmean(before), float(t.ppf(0.975, degrees)) * error


def differences(outcomes: Sequence[Outcome]) -> Table:
    """Tabulate each condition's `difference` from the first. Without repeated seeds, the table is empty."""
    metrics = _table_metrics(outcomes)
    rows = []
    for outcome in outcomes[1:]:
        cells = []
        for metric in metrics:
            cell = ""
            if found := difference(outcomes, outcome, metric):
                change, margin = found
                cell = f"{change:+.4f} ({change - margin:+.4f} to {change + margin:+.4f})"
            cells.append(cell)
        if any(cells):
            rows.append([outcome.condition.name, *cells])
    return [[f"Minus {outcomes[0].condition.name} (95% interval)", *metrics], *rows] if rows else []


def _levels_by_factor(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    levels: dict[str, list[str]] = {}
    for outcome in outcomes:
        for factor, level in outcome.condition.levels.items():
            if level not in levels.setdefault(factor, []):
                levels[factor].append(level)
    return levels


def _main_effect(outcomes: Sequence[Outcome], metric: str, factor: str, first: str, other: str) -> list[float]:
    """Return, for each seed, how much `metric` changes when `factor` goes from the level `first` to `other`.

    That is the mean difference over the pairs of conditions that differ in only that factor. A seed counts only if all
    of those runs are finished, so that a missing run is not mistaken for an effect.
    """
    values_by_levels = {frozenset(outcome.condition.levels.items()): outcome.values(metric) for outcome in outcomes}
    pairs = []
    for levels, before in values_by_levels.items():
        changed_levels = levels - {(factor, first)} | {(factor, other)}
        if (factor, first) in levels and changed_levels in values_by_levels:
            pairs.append((before, values_by_levels[changed_levels]))
    if not pairs:
        return []
    seeds = set.intersection(*[before.keys() & after.keys() for before, after in pairs])
    changes = []
    for seed in sorted(seeds):
        changes.append(statistics.fmean(after[seed] - before[seed] for before, after in pairs))
    return changes


def _csv_header(metrics: Sequence[str]) -> list[str]:
    return [f"{metric}_{part}" for metric in metrics for part in Estimate._fields]


def _write_effects(outcomes: Sequence[Outcome], metrics: Sequence[str], root: Path) -> Table:
    table = [["Main effect", "Seeds", *metrics]]
    csv_rows = []
    factors = _levels_by_factor(outcomes) if metrics else {}
    for factor, (first, *others) in factors.items():
        for other in others:
            changes = [_main_effect(outcomes, metric, factor, first, other) for metric in metrics]
            estimates = list(map(Estimate.of, changes))
            num_seeds = len(changes[0])
            csv_rows.append([factor, first, other, num_seeds, *chain.from_iterable(estimates)])
            table.append([f"{factor}: {first} to {other}", str(num_seeds), *[each.text("+") for each in estimates]])
    write_csv(root / EFFECTS_FILE, ["factor", "from", "to", "seeds", *_csv_header(metrics)], csv_rows)
    return table if csv_rows else []


def write_tables(outcomes: Sequence[Outcome], root: Path) -> Tables:
    """Write `summary.csv`, `effects.csv` and `summary.md`, and return the tables as text."""
    metrics = _table_metrics(outcomes)
    details = [name for name in measured(outcomes, LOWEST_HEAD_FIGURES) if name not in metrics]
    factors = list(_levels_by_factor(outcomes))
    summary = [["Condition", "Seeds", *metrics, "Published (not ours)"]]
    lowest_heads = [["Condition", *LOWEST_HEAD_TITLES]]
    csv_rows = []
    for outcome in outcomes:
        condition = outcome.condition
        estimates = outcome.estimates(metrics)
        summary.append([condition.name, str(len(outcome.results)), *map(Estimate.text, estimates), condition.published])
        lowest_heads.append([condition.name, *map(Estimate.text, outcome.estimates(LOWEST_HEAD_FIGURES))])
        row = [condition.name, *map(condition.levels.get, factors), len(outcome.results), *chain(*estimates)]
        csv_rows.append([*row, condition.published, *chain(*outcome.estimates(details))])
    header = ["condition", *factors, "seeds", *_csv_header(metrics), "published", *_csv_header(details)]
    write_csv(root / SUMMARY_CSV_FILE, header, csv_rows)

    tables = Tables(summary, _write_effects(outcomes, metrics, root), lowest_heads if details else [])
    shown = [summary, differences(outcomes), tables.effects, tables.lowest_heads]
    write_text(root / SUMMARY_MARKDOWN_FILE, "\n".join(markdown_table(table) for table in shown if table))
    return tables
