"""Rebuild the tables and plots of `docs/results.md` from the result files: `python -m results.rebuild`."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modeling_locality.core.storage import read_record, read_text, write_text
from modeling_locality.reports.markdown import markdown_table
from modeling_locality.studies.page import write_study_report
from modeling_locality.studies.plan import Study
from modeling_locality.studies.tables import Estimate, Table, read_outcomes, write_tables

RESULTS = Path(__file__).parent
PAGE = RESULTS.parent / "docs/results.md"
# A column of the transfer table -> its file in a run's folder, and the key of its mIoU.
TRANSFER = {
    "Hummingbird mIoU": ("hummingbird/results.json", "mean_iou"),
    "Probe mIoU": ("probe/all_results.json", "eval_mean_iou"),
}


def transfer_table(study: Study, root: Path) -> Table:
    rows = []
    for condition in study.conditions:
        folders = [study.folder(root, condition, seed) for seed in condition.seeds]
        scored = [folder for folder in folders if all((folder / file).exists() for file, _ in TRANSFER.values())]
        columns = ([read_record(folder / file)[key] for folder in scored] for file, key in TRANSFER.values())
        if scored:
            rows.append([condition.name, str(len(scored)), *(Estimate.of(column).text() for column in columns)])
    return [["Condition", "Seeds", *TRANSFER], *rows] if rows else []


def studies() -> Iterator[tuple[Study, Path]]:
    """Each study that has results, and their folder."""
    return ((Study.load(f"studies/{root.name}"), root) for root in sorted(RESULTS.glob("cpu-*")))


def rebuilt_page(scratch: Path) -> str:
    """The page, with a fresh table between each `<!-- NAME -->` and its `<!-- end -->`."""
    blocks = {}
    for study, root in studies():
        write_tables(read_outcomes(study, root), scratch)
        blocks[root.name] = read_text(scratch / "summary.md")
        if table := transfer_table(study, root):
            blocks[f"{root.name} transfer"] = markdown_table(table)
    return re.sub(
        r"<!-- (.+?) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{blocks[match[1]]}<!-- end -->",
        read_text(PAGE),
        flags=re.DOTALL,
    )


def redraw_plots(scratch: Path) -> None:
    """Replace the plots that the page shows with those of the studies' reports."""
    for study, root in studies():
        outcomes = read_outcomes(study, root)
        write_study_report(study, outcomes, write_tables(outcomes, scratch), scratch)
        (images := PAGE.parent / "images" / root.name).mkdir(exist_ok=True)
        for plot in re.findall(rf"\(images/{root.name}/(\w+\.png)\)", read_text(PAGE)):
            shutil.copyfile(scratch / plot, images / plot)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_text(PAGE, rebuilt_page(Path(folder)))
        redraw_plots(Path(folder))
