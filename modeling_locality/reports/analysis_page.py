"""The report of an analysis, and the files beside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from ..analysis.figures import Analysis
from ..analysis.findings import findings, headline
from ..analysis.verdict import verdict
from ..core.files import HEADS_FILE, HEADS_PLOT_FILE, METRICS_FILE
from ..core.storage import write_csv, write_record
from ..metrics.attention_distance import HEAD_METRICS
from . import plots
from .explorer import explorer_data
from .gallery import gallery
from .page import Section, write_page
from .plots import picture

_PROBE_ROWS = {
    "neighbour_cosine": "Cosine with the 4 neighbours, after the patch embedding",
    "position_accuracy": "Grid position from the token (top-1)",
    "position_accuracy_by_guessing": "The same by guessing the commonest position",
    "pixel_error": "Pixels from the token (L2 error)",
    "pixel_error_by_guessing": "The same by guessing the mean patch",
    "class_accuracy": "Image class from one token (top-1)",
}


def write_report(results: Sequence[Analysis], folder: Path, first_sections: Sequence[Section] = ()) -> Path:
    """Write the page and its files. With several models, `metrics.json` lists under `models` what it holds for one."""
    sections = [*first_sections, *analysis_sections(results, folder)]
    verdicts = [(result.name, verdict(result)) for result in results]
    notices = list(dict.fromkeys(notice for result in results for notice in result.notices))
    return write_page(folder, "Attention locality", [], notices, sections, verdicts, explorer_data(results))


def analysis_sections(results: Sequence[Analysis], folder: Path) -> list[Section]:
    """Write the figures and the plots, and return the sections that show them."""
    records = [result.to_dict() for result in results]
    write_record(folder / METRICS_FILE, records[0] if len(records) == 1 else {"models": records})
    write_csv(
        folder / HEADS_FILE,
        ("model", "layer", "head", *HEAD_METRICS),
        (
            (record["model"], layer, head, *(record[name][layer][head] for name in HEAD_METRICS))
            for record in records
            for layer, heads in enumerate(record["mad"])
            for head in range(len(heads))
        ),
    )
    pictures = [
        shown
        for index, result in enumerate(results, 1)
        for shown in picture(folder, f"samples_{index}", partial(gallery, result, results), result.name, True)
    ]
    text = "Each photo is shown as the model saw it, and attention is the mean over heads, on a square-root scale."
    if len(results) > 1:
        text += " All models are shown at the same depths, on the same colour scales."
    folded = [replace(section, is_folded=True) for section in _sections(results, folder)]
    return [Section("Sample photos", text, pictures), *folded]


def _sections(results: Sequence[Analysis], folder: Path) -> list[Section]:
    def heads(name: str, *metrics: str) -> list[tuple[str, str]]:
        return picture(folder, name, lambda: plots.by_head(results, metrics))

    def chart(draw: Callable[[plots.Results], Figure | None]) -> list[tuple[str, str]]:
        return picture(folder, draw.__name__, lambda: draw(results))

    settings = results[0].settings
    threshold = settings["outlier_threshold"]
    rule = f"{threshold:g}" if threshold else f"{settings['outlier_ratio']:g} times its image's median"
    has_prefix = any(result.layouts[0].num_prefix for result in results)
    return [
        Section(
            "Headline figures",
            "MAD is how far a head looks on average, as a share of the image's diagonal. Entropy is how widely it "
            "spreads its attention, from 0 for one patch to 1 for all alike. An outlier is a patch whose norm is over "
            f"{rule}. Brackets give 95% bootstrap intervals over images. Data: {settings['data']}.",
            points=[f"{result.name}: {' '.join(findings(result))}" for result in results],
            table=_headline_table(results),
        ),
        Section(
            "How far and how widely each head looks",
            "Each dot is a head. Uniform attention has a MAD of about 0.4. "
            + ("Attention is" if settings["renormalize"] else "Attention is not")
            + " renormalised over the patches.",
            heads(Path(HEADS_PLOT_FILE).stem, "mad", "entropy"),
        ),
        Section(
            "The MAD-entropy plane",
            "Heads at the bottom left are local and sharp, like a convolution. Those at the top right average the "
            "whole image.",
            chart(plots.plane),
        ),
        Section(
            "Self and prefix attention",
            "A head that attends to its own patch also has a low MAD. Attention on CLS and registers is not part of "
            "MAD or entropy.",
            heads("self_and_prefix", "self_attention", *["prefix_attention"] * has_prefix),
        ),
        Section(
            "Token norms and outliers",
            "The headline figure covers the second half of the blocks, since bright patches can pass in the first.",
            chart(plots.outliers),
        ),
        Section("Where outliers sit", "For the later block that has the most.", chart(plots.outlier_places)),
        Section(
            "What outliers hold",
            "Linear probes with equally many outlier and normal tokens, scored on images that they were not fitted on.",
            table=_probe_table(results),
        ),
        Section(
            "The learned Gaussians",
            "Each patch predicts a bell over its neighbours, which is added to its attention logits.",
            heads("gaussians", "gaussian_width", "gaussian_strength"),
        ),
        Section("Locality during training", "At each evaluation, on a fixed sample.", chart(plots.history)),
    ]


def _headline_table(results: Sequence[Analysis]) -> list[list[str]]:
    rows = [["Model", "Images", "Input", "Grid + prefix", *headline(results[0])]]
    for result in results:
        layout = result.layouts[0]
        size, grid = ("{}x{}".format(*pair) for pair in (result.settings["image_size"], layout.grid))
        shape = [str(result.summary["num_images"]), size, f"{grid} + {layout.num_prefix}"]
        rows.append([result.name, *shape, *headline(result).values()])
    return rows


def _probe_table(results: Sequence[Analysis]) -> list[list[str]]:
    def cells(scores: Mapping[str, float]) -> list[str]:
        return [f"{scores[kind]:.3f}" if kind in scores else "" for kind in ("normal", "outlier", "cls")]

    rows = [
        [result.name, title, *cells(result.probes[key])]
        for result in results
        for key, title in _PROBE_ROWS.items()
        if result.probes and result.probes.get(key)
    ]
    return [["Model", "Test", "Normal", "Outlier", "CLS"], *rows] if rows else []
