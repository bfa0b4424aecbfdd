"""Rebuild the tables and plots of `docs/results.md` from the result files: `python -m results.rebuild`."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modeling_locality.storage import read_record, read_text, write_text
from modeling_locality.training.study_plan import Study
from modeling_locality.training.study_report import write_study_report
from modeling_locality.training.study_tables import Estimate, Table, markdown_table, read_outcomes, write_tables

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


def blocks(scratch: Path) -> Iterator[tuple[str, str]]:
    """Each generated block of the page, by name. The studies' plots are left in `scratch/STUDY`."""
    for root in sorted(RESULTS.glob("cpu-*")):
        study = Study.load(f"studies/{root.name}")
        outcomes = read_outcomes(study, root)
        tables = write_tables(outcomes, scratch / root.name)
        write_study_report(study, outcomes, tables, scratch / root.name)
        yield root.name, read_text(scratch / root.name / "summary.md")
        if table := transfer_table(study, root):
            yield f"{root.name} transfer", markdown_table(table)


def rebuilt_page(scratch: Path) -> str:
    found = dict(blocks(scratch))
    return re.sub(
        r"<!-- (.+?) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{found[match[1]]}<!-- end -->",
        read_text(PAGE),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_text(PAGE, page := rebuilt_page(Path(folder)))
        for name, plot in re.findall(r"\(images/(cpu-[\w-]+)/(\w+\.png)\)", page):
            (images := PAGE.parent / "images" / name).mkdir(exist_ok=True)
            shutil.copyfile(Path(folder, name, plot), images / plot)
