"""Puts an analysis into words: its headline figures, and a verdict that says which command to run next.

docs/analyze.md states the verdict's rules.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.locations import shell_word
from ..metrics.tokens import FEW_OUTLIERS
from .result import Analysis, Origin

# The CutMix study (arXiv 2605.16390) found a lowest MAD of at most 0.024 with CutMix, and at least 0.210 without.
LOCAL_MAD = 0.1
# A head that stays on its own patch has a low MAD too. One that gives a third of its attention to other patches, spread
# evenly over the image, has about 0.13, so with this much on other patches a low MAD must come from near ones.
MIN_ON_OTHER_PATCHES = 1 / 3
MAX_CLS_COSINE = 0.8
_SAME_MAD = 0.01  # Mean MADs that are closer than this are called equal.
_MIN_GRID = 8  # On a smaller grid, even the next patch is much further away than `LOCAL_MAD`.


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
    layer, head = result.lowest_head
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
    if result.probes:
        sentences += result.probes["notes"]
    return sentences


def early_locality(results: Sequence[Analysis]) -> str:
    """Say which of several models is the most local in the first third of its blocks."""
    early = [float(np.mean(result.block_mad[: math.ceil(len(result.layouts) / 3)])) for result in results]
    order = np.argsort(early, kind="stable")
    figures = ", ".join(f"{early[index]:.3f} for {results[index].name}" for index in order)
    best, second = order[:2]
    if early[second] - early[best] < _SAME_MAD:
        outcome = f"{results[best].name} and {results[second].name} are about equally local"
    else:
        outcome = f"{results[best].name} is {'more' if len(results) == 2 else 'the most'} local"
    text = f"{outcome} early on. In the first third of the blocks, the mean MAD is {figures}."
    if len({result.layouts[0].grid for result in results}) > 1:
        text += " Their grids of patches differ, which changes MAD too."
    return text


def outlier_norms(result: Analysis) -> str:
    layer = result.outlier_layer
    return (
        f"In block {layer + 1}, a photo's largest patch norm averages {result.summary['max_patch_norm'][layer]:.0f}, "
        f"against a median of {result.summary['median_patch_norm'][layer]:.0f}."
    )


class Finding(NamedTuple):
    """One problem of a model: `text` gives the figure and its meaning, and `command` the fix, if there is one."""

    title: str
    text: str
    command: str = ""


def verdict(result: Analysis) -> list[Finding]:
    """Return the model's problems, the most serious first, or else one finding that says that there are none."""
    rules = (_heads_do_not_mix, _outliers, _readout_may_help, _no_local_head, _patches_resemble_cls)
    found = [finding for rule in rules if (finding := rule(result))]
    if found:
        return found
    is_mixing = mixing_heads(result)
    text = (
        "Outliers, the patches whose tokens have a far larger norm than the others, are "
        f"{result.summary['max_outlier_fraction']:.2%} of its patches. {is_mixing.sum()} of its {len(is_mixing)} heads "
        f"attend to other patches, and {local_heads(result).sum()} of the {len(is_mixing)} mostly to nearby ones."
    )
    if min(result.layouts[0].grid) < _MIN_GRID:
        text += " Its grid is too small to tell near patches from far ones."
    return [Finding("It looks healthy", text)]


def _convert_command(origin: Origin, flag: str, data: str, suffix: str) -> str:
    output = shell_word(f"{Path(origin.model).name or 'model'}-{suffix}")
    return f"locality convert {shell_word(origin.model)} {flag} --data {shell_word(data)} --output_dir {output}"


def _train_command(origin: Origin, recipe: str) -> str:
    command = f"locality train segmentation/{recipe} --model {shell_word(origin.model)} --data my-masks/"
    return command if origin.converts else ""


def _heads_do_not_mix(result: Analysis) -> Finding | None:
    is_idle = ~mixing_heads(result)
    if is_idle.mean() < 0.5:  # Pretrained models have a few such heads.
        return None
    on_self = np.concatenate(result.summary["self_attention"])[is_idle].mean()
    on_prefix = np.concatenate(result.summary["prefix_attention"])[is_idle].mean()
    text = (
        f"{is_idle.sum()} of its {len(is_idle)} heads give {on_self:.0%} of their attention to the patch itself and "
        f"{on_prefix:.0%} to CLS or registers. They gather almost nothing from other patches, however low their mean "
        "attention distance is. Check the weights and the preprocessing, or the training run."
    )
    place = "their own patch" if on_self >= on_prefix else "CLS or registers"
    return Finding(f"Its heads attend mostly to {place}", text)


def _outliers(result: Analysis) -> Finding | None:
    origin = result.origin
    fraction = result.summary["max_outlier_fraction"]
    if fraction < FEW_OUTLIERS:
        return None
    title = f"{fraction:.1%} of its patches are outliers"
    text = (
        f"An outlier is a patch whose token has a far larger norm than the others. {outlier_norms(result)} Such a "
        "token holds little of its own patch, so it shows as a spot in attention maps and dense features."
    )
    if origin.has_test_time_register:
        return Finding(title, f"{text} Convert the source again with more photos, or with a lower `--min_cosine`.")
    if not origin.converts or result.layouts[0].window:
        return Finding(title, f"{text} `convert` cannot add a register to this family. Prefer a model that has some.")
    text += " Test-time registers remove them without training. That cleans the maps, but may not raise any score."
    if origin.data is None:
        text += " Replace photos/ with a folder of 16 or more of yours."
    return Finding(title, text, _convert_command(origin, "--test_time_registers", origin.data or "photos/", "clean"))


def _readout_may_help(result: Analysis) -> Finding | None:
    if not result.origin.gains_from_readout:
        return None
    text = (
        f"Dense tasks get only block {len(result.layouts)}, unsmoothed. On the pretrained model of this family that we "
        "measured, smoothing and earlier blocks segmented better, with no training. This command tries them on your "
        "masks, in place of my-masks/, and keeps one only if it clearly wins."
    )
    command = _convert_command(result.origin, "--readout auto", "my-masks/", "readout")
    return Finding("Another readout may segment better", text, command)


def _no_local_head(result: Analysis) -> Finding | None:
    mad = np.concatenate(result.summary["mad"])[mixing_heads(result)]
    if not len(mad) or mad.min() < LOCAL_MAD or min(result.layouts[0].grid) < _MIN_GRID:
        return None
    text = (
        "MAD is how far a head looks on average, as a share of the image's diagonal. Among the heads that attend to "
        f"other patches, the lowest is {mad.min():.2f}, and a local head has under {LOCAL_MAD}. So no head favours a "
        "patch's neighbours, on which dense tasks rely."
    )
    if result.gaussians:
        return Finding("None of its heads looks locally", text)
    text += " If you train from scratch, add `--use_gaussian_bias --pooling prr`, which gave us better patch features."
    command = _train_command(result.origin, "retrofit")
    if command:
        text += " This command adds a bias on your masks. A gain is not certain, so compare `segmentation/probe`."
    return Finding("None of its heads looks locally", text, command)


def _patches_resemble_cls(result: Analysis) -> Finding | None:
    cosine = result.summary["cls_patch_cosine"][-1]
    if cosine is None or cosine < MAX_CLS_COSINE:
        return None
    text = (
        f"In the last block, a patch's cosine with CLS averages {cosine:.2f}, so patches describe the whole image more "
        "than their own place. A dense head should read earlier blocks too, as this recipe's head does."
    )
    return Finding("Its last patches resemble CLS", text, _train_command(result.origin, "fast"))
