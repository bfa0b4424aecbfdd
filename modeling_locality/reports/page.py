"""One offline HTML page of sections."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jinja2
import matplotlib
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from PIL import Image

from ..analysis.verdict import Finding
from ..core.files import REPORT_FILE
from ..core.storage import Json, write_text
from . import plots
from .section import Section


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the HTML gives such names in full
        yield


def data_url(image: Image.Image) -> str:
    """Encode a picture that holds photos, as JPEG, which takes a fraction of PNG's room."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def picture(
    folder: Path, name: str, draw: Callable[[], Figure | None], caption: str = "", has_photos: bool = False
) -> list[tuple[str, str]]:
    """Save a figure as `name.png`, and return it ready for embedding. Nothing, if there is nothing to draw."""
    path = folder / f"{name}.png"
    with drawing():
        figure = draw()
        if figure is None:
            return []
        folder.mkdir(parents=True, exist_ok=True)
        plots.save_figure(figure, path)
    if has_photos:
        with Image.open(path) as image:
            return [(caption, data_url(image))]
    return [(caption, f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}")]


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
