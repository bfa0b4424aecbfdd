"""Builds the manual's tables of measured figures from the files in `results/`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from modeling_locality.commands.studies.plan import Study
from modeling_locality.commands.studies.tables import Estimate, Outcome, Table, measured, read_outcomes
from modeling_locality.core.storage import read_record
from modeling_locality.metrics.locality_accumulator import LOWEST_HEAD_FIGURES, LOWEST_HEAD_TITLES
from modeling_locality.reports.formatting import markdown_table

RESULTS = Path(__file__).parents[1] / "results"
SCORES = {"accuracy": "Accuracy", "collage_mean_iou": "Collage mIoU", "collage_single_mean_iou": "Single-image mIoU"}
# Maps each column of the transfer table to a file in a run's folder, and to the key of the mIoU in that file.
TRANSFER = {
    "Hummingbird mIoU": ("hummingbird/results.json", "mean_iou"),
    "Probe mIoU": ("probe/all_results.json", "eval_mean_iou"),
}


def studies() -> Iterator[tuple[Study, Path]]:
    """Yield each study that has results, with the folder that holds them."""
    for root in sorted(RESULTS.glob("cpu-*")):
        yield Study.load(f"studies/{root.name}"), root


def cell(values: Iterable[float], scale: float = 100, decimals: int = 2) -> str:
    """Return the mean over seeds, by default in points, with the standard deviation if there are several."""
    estimate = Estimate.of([scale * value for value in values])
    return " ± ".join(f"{part:.{decimals}f}" for part in estimate if part is not None)


def study_table(outcomes: Sequence[Outcome]) -> Table:
    """Tabulate each condition's scores and its lowest attention distance."""
    scores = measured(outcomes, list(SCORES))
    table = [["Condition", "Seeds", *(SCORES[name] for name in scores), "min_mad"]]
    for outcome in outcomes:
        cells = [cell(outcome.values(name).values()) for name in scores]
        distance = cell(outcome.values("min_mad").values(), scale=1, decimals=3)
        table.append([outcome.condition.name, str(len(outcome.results)), *cells, distance])
    return table


def transfer_table(study: Study, root: Path) -> Table:
    """Tabulate how well each condition's features segment, over the seeds that have both scores."""
    rows = []
    for condition in study.conditions:
        seeds = []
        for seed in condition.seeds:
            folder = study.folder(root, condition, seed)
            if all((folder / file).exists() for file, _ in TRANSFER.values()):
                seeds.append([read_record(folder / file)[key] for file, key in TRANSFER.values()])
        if seeds:
            cells = [cell(column) for column in zip(*seeds, strict=True)]
            rows.append([condition.name, str(len(seeds)), *cells])
    return [["Condition", "Seeds", *TRANSFER], *rows] if rows else []


def pretrained_table() -> Table:
    table = [["Model", *LOWEST_HEAD_TITLES, "Outlier patches"]]
    for record in read_record(RESULTS / "pretrained/metrics.json")["models"]:
        figures = (f"{record[name]:.3f}" for name in LOWEST_HEAD_FIGURES)
        table.append([record["model"], *figures, f"{record['max_outlier_fraction']:.2%}"])
    return table


def result_tables() -> dict[str, str]:
    tables = {"pretrained": markdown_table(pretrained_table())}
    for study, root in studies():
        tables[root.name] = markdown_table(study_table(read_outcomes(study, root)))
        transfer = transfer_table(study, root)
        if transfer:
            tables[f"{root.name} transfer"] = markdown_table(transfer)
    return tables
