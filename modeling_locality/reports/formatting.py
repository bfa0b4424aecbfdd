"""Formats values and tables as plain text, Markdown and HTML."""

import html
import io
import re
from collections.abc import Iterable, Mapping, Sequence

import yaml
from PIL import Image


def cell_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def single_figures(record: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of a record that fit in one cell."""
    entries = ((name, value) for name, value in record.items() if name != "format_version")
    return {name: value for name, value in entries if isinstance(value, int | float | str)}


def markdown_text(value: object) -> str:
    """Text that Markdown and HTML show as it is."""
    return re.sub(r"[^\w .,:;/%()'=+-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", str(value))


def fenced_yaml(values: Mapping[str, object]) -> str:
    text = yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, default_flow_style=False)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}yaml\n{text}{fence}"


def markdown_table(table: Sequence[Sequence[str]]) -> str:
    lines = [[markdown_text(cell).replace("&#177;", "±") for cell in row] for row in table]
    lines.insert(1, ["---"] * len(table[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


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
