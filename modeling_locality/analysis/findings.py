"""A result in plain sentences and headline figures."""

import numpy as np

from ..metrics.tokens import FEW_OUTLIERS
from .result import Analysis

# Between the two groups of the CutMix study (arXiv 2605.16390): at most 0.024 with it, at least 0.210 without.
LOCAL_MAD = 0.1


def headline(result: Analysis) -> dict[str, str]:
    """The three headline figures as text, each with its interval."""
    figures = {
        "Lowest MAD": ("min_mad", result.summary["min_mad"], ".3f"),
        "Mean entropy": ("mean_entropy", result.mean_entropy, ".3f"),
        "Outlier patches": ("max_outlier_fraction", result.summary["max_outlier_fraction"], ".2%"),
    }
    texts = {}
    for title, (key, value, style) in figures.items():
        interval = result.intervals[key]
        texts[title] = f"{value:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")
    return texts


def findings(result: Analysis) -> list[str]:
    summary = result.summary
    mad = summary["mad"]
    layer = int(np.argmin([min(heads) for heads in mad]))
    head = int(np.argmin(mad[layer]))
    local, total = sum(value < LOCAL_MAD for heads in mad for value in heads), sum(map(len, mad))
    opening = (
        f"{local} of its {total} heads {'attends' if local == 1 else 'attend'} locally (MAD under {LOCAL_MAD})."
        if local
        else f"None of its {total} heads attends locally (MAD under {LOCAL_MAD})."
    )
    closest = (
        f"The most local, head {head + 1} of block {layer + 1}, looks {summary['mad_pixels'][layer][head]:.1f} px away "
        f"on average (MAD {summary['min_mad']:.3f})"
    )
    own = summary["self_attention"][layer][head]
    if own > 0.5:
        closest += f", largely because {own:.0%} of its attention stays on the patch itself"
    sentences = [opening, f"{closest}."]
    if len(mad) > 1:
        sentences.append(
            f"Mean MAD goes from {np.mean(mad[0]):.2f} in the first block to {np.mean(mad[-1]):.2f} in the last."
        )
    if result.layouts[0].window:
        sentences.append("Its attention is confined to windows, which bounds these distances.")
    return [*sentences, _outlier_sentence(result), *_probe_sentences(result)]


def _outlier_sentence(result: Analysis) -> str:
    summary, layer = result.summary, result.outlier_layer
    fraction = summary["max_outlier_fraction"]
    if not fraction:
        return "Its later blocks have no high-norm outlier tokens."
    if fraction < FEW_OUTLIERS:
        return f"Its later blocks have almost no high-norm outlier tokens (at most {fraction:.2%} of patches)."
    return (
        f"It has high-norm outlier tokens: {fraction:.1%} of patches in block {layer + 1}, where an image's largest "
        f"norm averages {summary['max_patch_norm'][layer]:.0f} against a median of "
        f"{summary['median_patch_norm'][layer]:.0f}."
    )


def _probe_sentences(result: Analysis) -> list[str]:
    return [] if result.probes is None else list(result.probes["notes"])
