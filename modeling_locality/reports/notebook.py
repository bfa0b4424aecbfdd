"""Results as a notebook shows them."""

import html
import io
from collections.abc import Iterable, Sequence

from PIL import Image

from .cells import cell_text


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell_text(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><caption>{html.escape(caption)}</caption>{line('th', header)}{body}</table>"


def png_bytes(picture: Image.Image) -> bytes:
    """Encode a picture, shrunk if it is large, as the notebook's file keeps it."""
    shown, buffer = picture.copy(), io.BytesIO()
    shown.thumbnail((800, 800))
    shown.save(buffer, "PNG")
    return buffer.getvalue()
