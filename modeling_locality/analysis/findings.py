"""Describes an analysis in headline figures and plain sentences."""

import numpy as np

from ..metrics.tokens import FEW_OUTLIERS
from .result import Analysis

# The CutMix study (arXiv 2605.16390) found a lowest MAD of at most 0.024 with CutMix, and at least 0.210 without.
LOCAL_MAD = 0.1
# A head that stays on its own patch has a low MAD too. One that gives a third of its attention to other patches, spread
# evenly over the image, has about 0.13, so with this much on other patches a low MAD must come from near ones.
MIN_ON_OTHER_PATCHES = 1 / 3


def mixing_heads(result: Analysis) -> np.ndarray:
    """Return, for the heads of all layers in order, whether each one really attends to other patches."""
    elsewhere = np.concatenate(result.summary["self_attention"]) + np.concatenate(result.summary["prefix_attention"])
    return 1 - elsewhere >= MIN_ON_OTHER_PATCHES


def local_heads(result: Analysis) -> np.ndarray:
    """Return, for the heads of all layers in order, whether each one attends to nearby patches."""
    return mixing_heads(result) & (np.concatenate(result.summary["mad"]) < LOCAL_MAD)


def headline(result: Analysis) -> dict[str, str]:
    """Return the three headline figures as text, each with its interval."""

    def text(key: str, value: float, style: str) -> str:
        interval = result.intervals[key]
        return f"{value:{style}} ({interval[0]:{style}} to {interval[1]:{style}})" if interval else f"{value:{style}}"

    return {
        "Lowest MAD": text("min_mad", result.summary["min_mad"], ".3f"),
        "Mean entropy": text("mean_entropy", result.mean_entropy, ".3f"),
        "Outlier patches": text("max_outlier_fraction", result.summary["max_outlier_fraction"], ".2%"),
    }


def findings(result: Analysis) -> list[str]:
    """Return a few sentences on the model's attention and outliers."""
    summary = result.summary
    mad = summary["mad"]
    is_local = local_heads(result)
    verb = "attend" if is_local.sum() > 1 else "attends"
    sentences = [
        f"{is_local.sum() or 'None'} of its {len(is_local)} heads {verb} locally (MAD under {LOCAL_MAD}, with at least "
        "a third of the attention on other patches)."
    ]
    layer = int(np.argmin([min(heads) for heads in mad]))
    head = int(np.argmin(mad[layer]))
    lowest = (
        f"The lowest MAD, {summary['min_mad']:.3f}, is that of head {head + 1} of block {layer + 1}, which looks "
        f"{summary['mad_pixels'][layer][head]:.1f} px away on average."
    )
    for key, place in (("self_attention", "the patch itself"), ("prefix_attention", "CLS or registers")):
        if summary[key][layer][head] > 0.5:
            lowest += f" {summary[key][layer][head]:.0%} of its attention stays on {place}."
    sentences.append(lowest)
    if len(mad) > 1:
        sentences.append(f"Mean MAD is {np.mean(mad[0]):.2f} in block 1 and {np.mean(mad[-1]):.2f} in the last block.")
    if result.layouts[0].window:
        sentences.append("Its attention is confined to windows, which bounds these distances.")

    fraction = summary["max_outlier_fraction"]
    if fraction < FEW_OUTLIERS:
        amount = "almost no" if fraction else "no"
        sentences.append(f"Its later blocks have {amount} high-norm outlier tokens ({fraction:.2%} of patches).")
    else:
        sentences.append(f"It has high-norm outlier tokens: {fraction:.1%} of patches. {outlier_norms(result)}")
    return sentences + result.probes["notes"] if result.probes else sentences


def outlier_norms(result: Analysis) -> str:
    layer = result.outlier_layer
    return (
        f"In block {layer + 1}, a photo's largest patch norm averages {result.summary['max_patch_norm'][layer]:.0f}, "
        f"against a median of {result.summary['median_patch_norm'][layer]:.0f}."
    )
