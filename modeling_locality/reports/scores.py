"""What `evaluate` returns."""

from collections.abc import Sequence
from typing import Any

from ..core.storage import Json
from .cells import single_figures
from .notebook import html_table

ScoreTable = tuple[Sequence[str], list[Sequence[object]]]  # a header and its rows


class Scores(dict[str, Any]):
    """The contents of `results.json`, as a dict that a notebook shows as tables."""

    def tables(self) -> list[ScoreTable]:
        if "models" in self:
            return [_comparison(self["models"])]
        figures: ScoreTable = (("Figure", "Value"), list(single_figures(self).items()))
        if "per_class_iou" not in self:
            return [figures]
        return [(("Class", "IoU"), list(zip(self["class_names"], self["per_class_iou"], strict=True))), figures]

    def _repr_html_(self) -> str:
        return "".join(html_table(header, rows) for header, rows in self.tables())


def _comparison(records: Sequence[Json]) -> ScoreTable:
    names = [name for name in records[0]["difference"] if all(name in record["difference"] for record in records)]
    rows: list[Sequence[object]] = [[records[0]["model"], *(records[0][name] for name in names)]]
    for record in records[1:]:
        rows.append([record["model"], *(f"{record[name]:.4f} ({record['difference'][name]:+.4f})" for name in names)])
    return ("Model", *names), rows
