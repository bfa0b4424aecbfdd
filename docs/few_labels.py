"""Builds the tables and the plot of `few-labels.md` from the results of `benchmarks.few_labels`."""

import json
import statistics
from pathlib import Path

import matplotlib

from modeling_locality.core.storage import read_text
from modeling_locality.reports.formatting import markdown_table
from modeling_locality.reports.plots import STYLE, panels, save_figure

RESULTS_FILE = Path(__file__).parents[1] / "results/few-labels.jsonl"
SETS = {"camvid": "CamVid", "facades": "Facades"}
MASKS = {1: "1", 5: "5", 20: "20", 0: "all"}
CURVES = {"full": "Full method", "random": "Random photos, no views", "unet": "U-Net"}
INGREDIENTS = {
    "random": "Random photos, no views",
    "suggested": "Suggested photos",
    "cutmix": "and CutMix views",
    "full": "and unlabelled photos: the full method",
}
CURVE_MINUTES = 2


def scores(key: str = "mean_iou", **wanted: object) -> list[float]:
    """Return the mIoU, in points, of each run that has these fields."""
    if wanted["masks"] == 0 and wanted["method"] == "random":
        wanted["method"] = "full"  # with all masks there is nothing to choose, and there are no views
    runs = map(json.loads, read_text(RESULTS_FILE).splitlines())
    return [100 * run[key] for run in runs if wanted.items() <= run.items()]


def cell(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(f"{value:.1f}" for value in values)
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"


def few_label_tables() -> dict[str, str]:
    five = [["Five masks, five minutes", *SETS.values()]]
    for method in ("random", "full"):
        five.append([CURVES[method], *(cell(scores(data=data, method=method, masks=5, minutes=5)) for data in SETS)])

    ingredients = [["One seed", "CamVid, validation", "CamVid, test", "Facades, validation", "Facades, test"]]
    for method, title in INGREDIENTS.items():
        row = [title]
        for data in SETS:
            for key in ("validation_mean_iou", "mean_iou"):
                row.append(cell(scores(key, data=data, method=method, masks=5, minutes=5, seed=0)))
        ingredients.append(row)

    curve = [["Data", "Masks", *CURVES.values(), "3 clicks per class"]]
    for data, name in (SETS | {"potholes": "Potholes"}).items():
        for masks, count in MASKS.items():
            cells = []
            for method in (*CURVES, "clicks"):
                cells.append(cell(scores(data=data, method=method, masks=masks, minutes=CURVE_MINUTES)))
            if any(cells):
                curve.append([name, count, *cells])
    tables = {"five masks": five, "few-label ingredients": ingredients, "few-label curve": curve}
    return {name: markdown_table(table) for name, table in tables.items()}


def draw_curve(path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure, axes = panels(list(SETS.values()), share="row")
        for axis, data in zip(axes, SETS, strict=True):
            for method, title in CURVES.items():
                means = []
                for masks in MASKS:
                    means.append(statistics.mean(scores(data=data, method=method, masks=masks, minutes=CURVE_MINUTES)))
                axis.plot(list(MASKS.values()), means, marker="o", label=title)
            axis.set_xlabel("Masks")
            axis.set_ylim(bottom=0, top=70)
        axes[0].set_ylabel(f"mIoU after {CURVE_MINUTES} minutes on one core")
        axes[1].legend()
        save_figure(figure, path)
