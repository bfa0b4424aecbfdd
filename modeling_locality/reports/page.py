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
from ..core.storage import write_text


@dataclass
class Section:
    """A titled part of the page. It is left out unless it has pictures, a table or bullet points."""

    title: str
    text: str = ""
    pictures: Sequence[tuple[str, str]] = ()  # each is a caption and a data URL
    table: Sequence[Sequence[object]] = ()  # the first row is the header
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)  # a tint from 0 to 1, by (row, column)
    points: Sequence[str] = ()
    is_folded: bool = False


def data_url(image: Image.Image) -> str:
    """Encode a picture as a JPEG data URL. For photos, that is much smaller than PNG."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _with_code(text: str) -> Markup:
    """Escape text, and format the parts in backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def write_page(
    folder: Path,
    title: str,
    summaries: Sequence[tuple[str, str]],
    notices: Sequence[str],
    sections: Sequence[Section],
    verdicts: Sequence[tuple[str, Sequence[Finding]]] = (),
    explorer: Mapping[str, object] | None = None,
) -> Path:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["prose"] = _with_code
    shown = [section for section in sections if section.pictures or section.table or section.points]
    page = environment.get_template("page.html.jinja").render(
        title=title, summaries=summaries, notices=notices, sections=shown, verdicts=verdicts, explorer=explorer
    )
    write_text(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
