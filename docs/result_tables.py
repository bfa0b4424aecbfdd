"""Builds the manual's tables of measured figures from the files in `results/`."""

from collections.abc import Iterator
from pathlib import Path

from modeling_locality.commands.studies.plan import Study
from modeling_locality.commands.studies.tables import Estimate, Table, read_outcomes, write_tables
from modeling_locality.core.storage import read_record, read_text
from modeling_locality.metrics.locality_accumulator import LOWEST_HEAD_FIGURES, LOWEST_HEAD_TITLES
from modeling_locality.reports.formatting import markdown_table

RESULTS = Path(__file__).parents[1] / "results"
# Maps each column of the transfer table to a file in a run's folder, and to the key of the mIoU in that file.
TRANSFER = {
    "Hummingbird mIoU": ("hummingbird/results.json", "mean_iou"),
    "Probe mIoU": ("probe/all_results.json", "eval_mean_iou"),
}


def studies() -> Iterator[tuple[Study, Path]]:
    """Yield each study that has results, with the folder that holds them."""
    for root in sorted(RESULTS.glob("cpu-*")):
        yield Study.load(f"studies/{root.name}"), root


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
            cells = [Estimate.of(column).text() for column in zip(*seeds, strict=True)]
            rows.append([condition.name, str(len(seeds)), *cells])
    return [["Condition", "Seeds", *TRANSFER], *rows] if rows else []


def pretrained_table() -> Table:
    table = [["Model", *LOWEST_HEAD_TITLES, "Outlier patches"]]
    for record in read_record(RESULTS / "pretrained/metrics.json")["models"]:
        figures = (f"{record[name]:.3f}" for name in LOWEST_HEAD_FIGURES)
        table.append([record["model"], *figures, f"{record['max_outlier_fraction']:.2%}"])
    return table


def result_tables(scratch: Path) -> dict[str, str]:
    tables = {"pretrained": markdown_table(pretrained_table())}
    for study, root in studies():
        write_tables(read_outcomes(study, root), scratch)
        tables[root.name] = read_text(scratch / "summary.md")
        transfer = transfer_table(study, root)
        if transfer:
            tables[f"{root.name} transfer"] = markdown_table(transfer)
    return tables
