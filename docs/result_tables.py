"""The tables of measured figures, from the files in `results/`."""

from collections.abc import Iterator
from pathlib import Path

from modeling_locality.core.storage import Json, read_record, read_text
from modeling_locality.jobs.studies.plan import Study
from modeling_locality.jobs.studies.tables import Estimate, Table, read_outcomes, write_tables
from modeling_locality.metrics.locality_accumulator import LOWEST_HEAD_FIGURES
from modeling_locality.metrics.titles import LOWEST_HEAD_TITLES
from modeling_locality.reports.markdown import markdown_table
from modeling_locality.reports.scores import with_interval

RESULTS = Path(__file__).parents[1] / "results"
# A column of the transfer table -> its file in a run's folder, and the key of its mIoU.
TRANSFER = {
    "Hummingbird mIoU": ("hummingbird/results.json", "mean_iou"),
    "Probe mIoU": ("probe/all_results.json", "eval_mean_iou"),
}
CURES = ("as it comes", "registers", "readout", "both")
CURED_MODELS = ("siglip-base-patch16-224", "vit-base-patch16-224", "dinov2-small", "dinov2-base")


def studies() -> Iterator[tuple[Study, Path]]:
    """Each study that has results, and their folder."""
    return ((Study.load(f"studies/{root.name}"), root) for root in sorted(RESULTS.glob("cpu-*")))


def transfer_table(study: Study, root: Path) -> Table:
    rows = []
    for condition in study.conditions:
        folders = [study.folder(root, condition, seed) for seed in condition.seeds]
        scored = [folder for folder in folders if all((folder / file).exists() for file, _ in TRANSFER.values())]
        columns = ([read_record(folder / file)[key] for folder in scored] for file, key in TRANSFER.values())
        if scored:
            rows.append([condition.name, str(len(scored)), *(Estimate.of(column).text() for column in columns)])
    return [["Condition", "Seeds", *TRANSFER], *rows] if rows else []


def _cure_cell(record: Json | None) -> str:
    if record is None:
        return "Not needed"
    if record["outcome"] is None:
        return with_interval(record["mean_iou"], record["mean_iou_interval"])
    if record["model"] == "readout" and record["readout_blocks"] is None:
        return "Default kept"
    return with_interval(record["difference"]["mean_iou"], record["difference_interval"]["mean_iou"], "+")


def _chosen_readout(record: Json) -> str:
    blocks = record["readout_blocks"]
    if blocks is None:
        return ""
    span = f"{blocks[0]}-{blocks[-1]}" if blocks[1:] else str(blocks[0])
    return f"{span}; {record['readout_smoothing']:g}"


def cures_table() -> Table:
    table = [["Model", "Data", *(cure.capitalize() for cure in CURES), "Blocks; smoothing"]]
    for model in CURED_MODELS:
        for path in sorted((RESULTS / "cures" / model).glob("*.json")):
            records = {record["model"]: record for record in read_record(path)["models"]}
            cells = (_cure_cell(records.get(cure)) for cure in CURES)
            table.append([model, path.stem, *cells, _chosen_readout(records["readout"])])
    return table


def pretrained_table() -> Table:
    table = [["Model", *LOWEST_HEAD_TITLES, "Outlier patches"]]
    for record in read_record(RESULTS / "pretrained/metrics.json")["models"]:
        figures = (f"{record[name]:.3f}" for name in LOWEST_HEAD_FIGURES)
        table.append([record["model"], *figures, f"{record['max_outlier_fraction']:.2%}"])
    return table


def result_tables(scratch: Path) -> dict[str, str]:
    tables = {"cures": markdown_table(cures_table()), "pretrained": markdown_table(pretrained_table())}
    for study, root in studies():
        write_tables(read_outcomes(study, root), scratch)
        tables[root.name] = read_text(scratch / "summary.md")
        transfer = transfer_table(study, root)
        if transfer:
            tables[f"{root.name} transfer"] = markdown_table(transfer)
    return tables
