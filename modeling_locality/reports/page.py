"""Writes a report as one HTML page that works offline."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from ..analysis.findings import Finding
from ..core.files import REPORT_FILE
from ..core.provenance import Provenance
from ..core.storage import write_text

Picture = tuple[str, ...]  # a caption, and the data URLs of parts that lie side by side where the screen has room


@dataclass
class Section:
    """A titled part of the page. It is left out if it has nothing but a text."""

    title: str
    text: str = ""
    pictures: Sequence[Picture] = ()
    legend: Sequence[tuple[str, str]] = ()  # the name and the colour of each class in the pictures
    table: Sequence[Sequence[object]] = ()  # the first row is the header
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)  # a tint from 0 to 1, by (row, column)
    is_matrix: bool = False  # the table's columns are narrow, and their titles upright
    points: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    explorer: Mapping[str, object] | None = None
    is_folded: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.pictures or self.table or self.points or self.findings or self.explorer)


def recipe_section(name: str, provenance: Provenance | None) -> Section:
    """Return the folded list of the keys that a model was trained with."""
    table = [("Key", "Value"), *provenance.recipe.items()] if provenance else []
    return Section(f"The recipe of {name}", "Keys that are not listed had their defaults.", table=table, is_folded=True)


def data_url(image: Image.Image, kind: str = "JPEG") -> str:
    """Encode a picture as a data URL. For photos, JPEG is much smaller than PNG."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, kind, quality=80, subsampling=0)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _with_code(text: str) -> Markup:
    """Escape text, and format the parts in backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def write_page(
    folder: Path,
    title: str,
    summaries: Sequence[tuple[str, str]],
    notices: Sequence[str],
    sections: Sequence[Section],
) -> Path:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["prose"] = _with_code
    shown = [section for section in sections if not section.is_empty]
    page = environment.get_template("page.html.jinja").render(
        title=title, summaries=summaries, notices=notices, sections=shown
    )
    write_text(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
