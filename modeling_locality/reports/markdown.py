"""Text, tables and YAML inside Markdown."""

import re
from collections.abc import Mapping, Sequence

import yaml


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
