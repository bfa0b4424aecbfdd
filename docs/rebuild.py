"""Write the generated parts of the manual: `python -m docs.rebuild`.

Those are the text between each `<!-- NAME -->` and its `<!-- end -->`, the tutorial's notebook, and the plots.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

from modeling_locality.commands.studies.page import write_study_report
from modeling_locality.commands.studies.tables import read_outcomes, write_tables
from modeling_locality.core.storage import read_text, write_text

from .few_labels import draw_curve, few_label_tables
from .result_tables import result_tables, studies

DOCS = Path(__file__).parent
_BLOCK = re.compile(r"<!-- (.+?) -->\n.*?<!-- end -->", re.DOTALL)


def notebook(markdown: str) -> str:
    """Return a Jupyter notebook with a code cell for each Python block, and Markdown cells for the text between."""
    cells = []
    for index, text in enumerate(re.split(r"```python\n(.*?)```", markdown, flags=re.DOTALL)):
        kind: dict[str, object] = {"cell_type": "markdown"}
        if index % 2:
            kind = {"cell_type": "code", "execution_count": None, "outputs": []}
        cells.append({**kind, "id": f"cell-{index}", "metadata": {}, "source": text.strip().splitlines(keepends=True)})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    content = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(content, indent=1) + "\n"


def generated_files() -> dict[Path, str]:
    blocks = result_tables() | few_label_tables()
    files = {DOCS / "tutorial.ipynb": notebook(read_text(DOCS / "tutorial.md"))}
    for page in DOCS.glob("*.md"):
        files[page] = _BLOCK.sub(lambda found: f"<!-- {found[1]} -->\n{blocks[found[1]]}<!-- end -->", read_text(page))
    return files


def redraw_plots(scratch: Path) -> None:
    """Replace the plots that `results.md` shows with those of the studies' reports."""
    for study, root in studies():
        outcomes = read_outcomes(study, root)
        write_study_report(study, outcomes, write_tables(outcomes, scratch), scratch)
        for plot in re.findall(rf"\(images/{root.name}/(\w+\.png)\)", read_text(DOCS / "results.md")):
            shutil.copyfile(scratch / plot, DOCS / "images" / root.name / plot)


if __name__ == "__main__":
    for path, text in generated_files().items():
        write_text(path, text)
    with tempfile.TemporaryDirectory() as folder:
        redraw_plots(Path(folder))
    draw_curve(DOCS / "images/few-labels.png")
