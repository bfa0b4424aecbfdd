"""Writes the report of an analysis, with `metrics.json`, `heads.csv` and the plots."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..analysis.findings import early_locality, findings, headline, verdict
from ..analysis.result import Analysis
from ..core.files import HEADS_FILE, HEADS_PLOT_FILE, METRICS_FILE
from ..core.storage import write_csv, write_record
from ..metrics.attention_distance import HEAD_METRICS
from . import plots
from .explorer import explorer_data
from .gallery import gallery
from .page import Picture, Section, recipe_section, write_page

_PROBE_ROWS = {
    "neighbour_cosine": "Cosine with the 4 neighbours, after the patch embedding",
    "position_accuracy": "Grid position from the token (top-1)",
    "position_accuracy_by_guessing": "The same by guessing the commonest position",
    "pixel_error": "Pixels from the token (L2 error)",
    "pixel_error_by_guessing": "The same by guessing the mean patch",
    "class_accuracy": "Image class from one token (top-1)",
}


def write_report(results: Sequence[Analysis], folder: Path, first_sections: Sequence[Section] = ()) -> Path:
    """Write the page and its files. With several models, `metrics.json` has one record each under `models`."""
    sections = list(first_sections)
    if len(results) > 1:
        text = "MAD is how far a block's heads look on average. A head that stays on its own patch lowers it too."
        chart = plots.picture(folder, "mad_by_block", partial(plots.mad_by_block, results))
        sections.append(Section("Which model looks locally", text, chart, points=[early_locality(results)]))
    sections += [Section(result.name, findings=verdict(result)) for result in results]
    sections += [explorer_section(results), *analysis_sections(results, folder)]
    sections += [recipe_section(result.name, result.provenance) for result in results]
    notices = list(dict.fromkeys(chain.from_iterable(result.notices for result in results)))
    summaries = [(result.name, _summary(result)) for result in results]
    return write_page(folder, "Attention locality", summaries, notices, sections)


def _summary(result: Analysis) -> str:
    height, width = result.settings["image_size"]
    count = result.summary["num_images"]
    images = "1 image" if count == 1 else f"{count:,} images"
    text = f"It was measured at {height}x{width} px on {images} ({result.settings['data']})."
    if result.provenance:
        return f"{result.provenance} {text}"
    return f"The model comes from {result.origin.base_model}. {text}" if result.origin.base_model else text


def explorer_section(results: Sequence[Analysis]) -> Section:
    text = (
        "Point at a patch to see where it looks. A click or a tap holds the patch, and a second one lets it go. "
        "The arrow keys move it too. Each map has its own colour scale."
    )
    if any(len({block.layer for block in result.snapshots}) < len(result.layouts) for result in results):
        text += (
            " To keep this file small, some blocks are left out. `locality analyze --explorer_blocks 2 5` adds some."
        )
    return Section("Explorer", text, explorer=explorer_data(results))


def analysis_sections(results: Sequence[Analysis], folder: Path) -> list[Section]:
    """Write the figures and the plots, and return the sections that show them."""
    records = [result.to_dict() for result in results]
    write_record(folder / METRICS_FILE, records[0] if len(records) == 1 else {"models": records})
    rows = []
    for record in records:
        for layer, heads in enumerate(record["mad"]):
            for head in range(len(heads)):
                rows.append([record["model"], layer, head, *(record[name][layer][head] for name in HEAD_METRICS)])
    write_csv(folder / HEADS_FILE, ("model", "layer", "head", *HEAD_METRICS), rows)
    pictures = []
    for number, result in enumerate(results, 1):
        draw = partial(gallery, result, results)
        pictures += plots.picture(folder, f"samples_{number}", draw, caption=result.name, has_photos=True)
    text = "Each photo is shown as the model saw it, and attention is the mean over heads."
    if len(results) > 1:
        text += " All models are shown at the same depths."
    folded = [replace(section, is_folded=True) for section in _sections(results, folder)]
    return [Section("Sample photos", text, pictures), *folded]


def _sections(results: Sequence[Analysis], folder: Path) -> list[Section]:
    def plot(name: str, draw: Callable, *metrics: str) -> list[Picture]:
        return plots.picture(folder, name, partial(draw, results, *metrics))

    settings = results[0].settings
    threshold = settings["outlier_threshold"]
    rule = f"{threshold:g}" if threshold else f"{settings['outlier_ratio']:g} times its image's median"
    renormalized = "renormalised" if settings["renormalize"] else "not renormalised"
    prefix = ["prefix_attention"] if any(result.layouts[-1].num_prefix for result in results) else []
    return [
        Section(
            "Headline figures",
            "MAD (mean attention distance) is how far a head looks, as a share of the image's diagonal. Entropy is 0 "
            "for attention on one patch, and 1 for uniform attention. An outlier is a patch whose norm is over "
            f"{rule}. Brackets give 95% bootstrap intervals over images. Data: {settings['data']}.",
            points=[f"{result.name}: {' '.join(findings(result))}" for result in results],
            table=_headline_table(results),
        ),
        Section(
            "How far and how widely each head looks",
            f"Each dot is a head. Uniform attention has a MAD of about 0.4. Attention is {renormalized} over patches.",
            plot(Path(HEADS_PLOT_FILE).stem, plots.by_head, "mad", "entropy"),
        ),
        Section(
            "The MAD-entropy plane",
            "Heads at the bottom left are local and sharp, like a convolution. Those at the top right are global.",
            plots.picture(folder, "plane", partial(plots.plane, {result.name: result.summary for result in results})),
        ),
        Section(
            "Self and prefix attention",
            "A head that attends to its own patch also has a low MAD. MAD and entropy leave out CLS and registers.",
            plot("self_and_prefix", plots.by_head, "self_attention", *prefix),
        ),
        Section(
            "Token norms and outliers",
            "The headline figure uses the later half of the blocks. Earlier, bright patches can look like outliers.",
            plot("outliers", plots.outliers),
        ),
        Section(
            "Where outliers sit",
            "This is the later block that has the most outliers.",
            plot("outlier_places", plots.outlier_places),
        ),
        Section(
            "What outliers hold",
            "Linear probes are fitted to equally many outlier and normal tokens, and are scored on other images.",
            table=_probe_table(results),
        ),
        Section(
            "The learned Gaussians",
            "Each patch predicts a Gaussian over its neighbours, which is added to its attention logits.",
            plot("gaussians", plots.by_head, "gaussian_width", "gaussian_strength"),
        ),
        Section(
            "Locality during training", "Each evaluation measures the same images.", plot("history", plots.history)
        ),
    ]


def _headline_table(results: Sequence[Analysis]) -> list[list[str]]:
    rows = [["Model", "Images", "Input", "Grid + prefix", *headline(results[0])]]
    for result in results:
        height, width = result.settings["image_size"]
        layout = result.layouts[0]
        prefixes = " or ".join(map(str, sorted({each.num_prefix for each in result.layouts})))
        grid = f"{layout.grid[0]}x{layout.grid[1]} + {prefixes}"
        rows.append([result.name, result.summary["num_images"], f"{height}x{width}", grid, *headline(result).values()])
    return rows


def _probe_table(results: Sequence[Analysis]) -> list[list[str]]:
    rows = []
    for result in results:
        probes: Mapping[str, Any] = result.probes or {}
        for key, title in _PROBE_ROWS.items():
            if scores := probes.get(key):
                cells = [f"{scores[kind]:.3f}" if kind in scores else "" for kind in ("normal", "outlier", "cls")]
                rows.append([result.name, title, *cells])
    return [["Model", "Test", "Normal", "Outlier", "CLS"], *rows] if rows else []
