"""Formats the scores of `evaluate` and the candidates of `convert --readout auto` as tables."""

from collections.abc import Sequence
from typing import Any

from ..analysis.protocols.readout_choice import LEVEL, ReadoutChoice
from ..core.locations import shown_name
from ..metrics.review import SCORE_TITLES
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
            if interval := self.get(f"{name}_interval"):
                rows.append((f"{name}, 95% interval", f"{interval[0]:.4f} to {interval[1]:.4f}"))
        figures: ScoreTable = (("Figure", "Value"), rows)
        if "per_class_iou" not in self:
            return [figures]
        return [(("Class", "IoU"), list(zip(self["class_names"], self["per_class_iou"], strict=True))), figures]

    def _repr_html_(self) -> str:
        return "".join(html_table(header, rows) for header, rows in self.tables())


def _comparison(records: Sequence[dict[str, Any]]) -> ScoreTable:
    [score] = records[0]["difference_interval"]
    rows: list[Sequence[object]] = []
    for record in records:
        row = [record["model"], with_interval(record[score], record.get(f"{score}_interval")), "", ""]
        if record["outcome"]:
            row[2] = with_interval(record["difference"][score], record["difference_interval"][score], "+")
            row[3] = record["outcome"].capitalize()
        rows.append(row)
    title = f"{SCORE_TITLES.get(score, score)}, % (95% interval)"
    return ("Model", title, "Difference from the first", "Outcome"), rows


def with_interval(value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    """Format a score and its interval in percent, as in `70.4 (68.1 to 72.3)`."""
    text = f"{100 * value:{sign}.1f}"
    return f"{text} ({100 * interval[0]:{sign}.1f} to {100 * interval[1]:{sign}.1f})" if interval else text


def comparison_section(records: Sequence[dict[str, Any]]) -> Section:
    """Return the table that opens the report on several models."""
    header, rows = _comparison([record | {"model": shown_name(record["model"])} for record in records])
    text = (
        f"Every model saw the same {records[0]['samples']} images. A difference's interval is a paired bootstrap over "
        "images. If it includes 0, these images cannot tell the two models apart. It does not cover the variation "
        "between training runs, and is too narrow for frames of one video."
    )
    return Section("Comparison", text, table=[header, *rows])


def readout_table(choice: ReadoutChoice) -> ScoreTable:
    """Return a row for each candidate. The first is the model's present readout, which the others' gains are over."""
    rows: list[Sequence[object]] = []
    for readout, mean_iou, interval in choice.candidates:
        row = ["last (default)", "0", f"{100 * mean_iou:.1f}", "", "Chosen" if readout == choice.winner else ""]
        if readout is not None:
            row[0] = " ".join(map(str, readout.blocks)) + ("" if rows else " (present)")
            row[1] = f"{readout.smoothing:g}"
        if rows:
            row[3] = with_interval(mean_iou - choice.candidates[0].mean_iou, interval, "+")
        rows.append(row)
    return ("Blocks", "Smoothing", "Mean IoU, %", f"Gain ({LEVEL:.0%} interval)", ""), rows
