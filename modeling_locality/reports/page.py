"""One offline HTML page of sections."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from ..analysis.verdict import Finding
from ..core.files import REPORT_FILE
from ..core.storage import Json, write_text


@dataclass
class Section:
    """A part of the page: a title, a caption, and pictures (by their captions), a table or a list of points.

    `shades` tints some cells of the table, by (row, column), from 0 to 1.
    """

    title: str
    text: str = ""
    pictures: list[tuple[str, str]] = field(default_factory=list)
    table: Sequence[Sequence[str]] = ()
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)
    points: Sequence[str] = ()
    is_folded: bool = False


def data_url(image: Image.Image) -> str:
    """Encode a picture that holds photos, as JPEG, which takes a fraction of PNG's room."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def picture(*args, **kwargs):  # noqa: ANN  # MOVED
    from .plots import picture

    return picture(*args, **kwargs)


def _with_code(text: str) -> Markup:
    """Escape text, and set what stands in backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def write_page(
    folder: Path,
    title: str,
    summaries: Sequence[tuple[str, str]],
    notices: Sequence[str],
    sections: Sequence[Section],
    verdicts: Sequence[tuple[str, Sequence[Finding]]] = (),
    explorer: Json | None = None,
) -> Path:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["prose"] = _with_code
    shown = [section for section in sections if section.pictures or section.table or section.points]
    page = environment.get_template("page.html.jinja").render(
        title=title, summaries=summaries, notices=notices, sections=shown, verdicts=verdicts, explorer=explorer
    )
    write_text(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
