"""Formats values and tables as plain text, Markdown and HTML."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence

import yaml


def cell_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def single_figures(record: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of a record that fit in one cell."""
    entries = {name: value for name, value in record.items() if name != "format_version"}
    return {name: value for name, value in entries.items() if isinstance(value, int | float | str)}


def markdown_text(value: object) -> str:
    """Escape text for Markdown and HTML. An underscore inside a word is harmless, and stays."""
    return re.sub(r"[^\w .,:;/%()'=+±-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", str(value))


def fenced_yaml(values: Mapping[str, object]) -> str:
    text = yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, default_flow_style=False)
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"  # longer than any run of backticks in the text
    return f"{fence}yaml\n{text}{fence}"


def markdown_table(table: Sequence[Sequence[str]]) -> str:
    header, *rows = table
    text = ""
    for row in (header, ["---"] * len(header), *rows):
        text += f"| {' | '.join(map(markdown_text, row))} |\n"
    return text


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell_text(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><caption>{html.escape(caption)}</caption>{line('th', header)}{body}</table>"
