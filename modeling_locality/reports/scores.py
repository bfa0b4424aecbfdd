"""Scores as tables: what `evaluate` returns, and the candidates for a readout."""

from collections.abc import Sequence
from typing import Any

from ..core.locations import shown_name
from ..core.storage import Json
from ..metrics.review import SCORE_TITLES
from ..protocols.readout_choice import LEVEL, ReadoutChoice
from .formatting import html_table, single_figures
from .page import Section

ScoreTable = tuple[Sequence[str], list[Sequence[object]]]  # a header and its rows


class Scores(dict[str, Any]):
    """The contents of `results.json`, as a dict that a notebook shows as tables."""

    def tables(self) -> list[ScoreTable]:
        if "models" in self:
            return [_comparison(self["models"])]
        rows: list[Sequence[object]] = []
        for name, value in single_figures(self).items():
            rows.append((name, value))
            if self.get(f"{name}_interval"):
                rows.append((f"{name}, 95% interval", "{:.4f} to {:.4f}".format(*self[f"{name}_interval"])))
        figures: ScoreTable = (("Figure", "Value"), rows)
        if "per_class_iou" not in self:
            return [figures]
        return [(("Class", "IoU"), list(zip(self["class_names"], self["per_class_iou"], strict=True))), figures]

    def _repr_html_(self) -> str:
        return "".join(html_table(header, rows) for header, rows in self.tables())


def _comparison(records: Sequence[Json]) -> ScoreTable:
    [score] = records[0]["difference_interval"]
    rows: list[Sequence[object]] = []
    for record in records:
        row = [record["model"], with_interval(record[score], record.get(f"{score}_interval")), "", ""]
        if record["outcome"]:
            difference = with_interval(record["difference"][score], record["difference_interval"][score], "+")
            row[2:] = difference, record["outcome"].capitalize()
        rows.append(row)
    return (
        "Model",
        f"{SCORE_TITLES.get(score, score)}, % (95% interval)",
        "Difference from the first",
        "Outcome",
    ), rows


def with_interval(value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    shown = [f"{100 * each:{sign}.1f}" for each in (value, *(interval or ()))]
    return "{} ({} to {})".format(*shown) if interval else shown[0]


def comparison_section(records: Sequence[Json]) -> Section:
    """Return the table that opens the report on several models."""
    header, rows = _comparison([record | {"model": shown_name(record["model"])} for record in records])
    text = (
        f"Every model saw the same {records[0]['samples']} images. A difference's interval comes from drawing images "
        "again and scoring both models on each draw. Where it holds 0, these images cannot tell the two apart. It "
        "leaves out the luck of a training run, and is too narrow for frames of one video."
    )
    return Section("Comparison", text, table=[header, *([str(cell) for cell in row] for row in rows)])


def readout_table(choice: ReadoutChoice) -> ScoreTable:
    rows: list[Sequence[object]] = []
    for readout, mean_iou, interval in choice.candidates:
        gain = with_interval(mean_iou - choice.candidates[0].mean_iou, interval, "+") if readout else ""
        blocks = "last (default)" if readout is None else " ".join(map(str, readout.blocks))
        smoothing = f"{readout.smoothing if readout else 0:g}"
        rows.append([blocks, smoothing, f"{100 * mean_iou:.1f}", gain, "Chosen" if readout == choice.winner else ""])
    return ("Blocks", "Smoothing", "Mean IoU, %", f"Gain ({LEVEL:.0%} interval)", ""), rows
