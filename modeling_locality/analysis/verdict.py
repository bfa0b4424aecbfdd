"""Says what an analysis means for dense tasks, and which command to run next. docs/analyze.md states the rules."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.locations import shell_word
from ..metrics.tokens import FEW_OUTLIERS
from .findings import LOCAL_MAD, local_heads, mixing_heads, outlier_norms
from .result import Analysis, Origin

MAX_CLS_COSINE = 0.8
_MIN_GRID = 8  # On a smaller grid, even the next patch is much further away than `LOCAL_MAD`.


class Finding(NamedTuple):
    """One problem of a model: `text` gives the figure and its meaning, and `command` the fix, if there is one."""

    title: str
    text: str
    command: str = ""


def verdict(result: Analysis) -> list[Finding]:
    """Return the model's problems, the most serious first, or else one finding that says that there are none."""
    rules = (_heads_do_not_mix, _outliers, _readout_may_help, _no_local_head, _patches_resemble_cls)
    found = [finding for rule in rules if (finding := rule(result))]
    text = (
        "Outliers, the patches whose tokens have a far larger norm than the others, are "
        f"{result.summary['max_outlier_fraction']:.2%} of its patches. {mixing_heads(result).mean():.0%} of its heads "
        f"attend to other patches, and {local_heads(result).sum()} to nearby ones."
    )
    if min(result.layouts[0].grid) < _MIN_GRID:
        text += " Its grid is too small to tell near patches from far ones."
    return found or [Finding("It looks healthy", text)]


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
    command = "" if result.gaussians else _train_command(result.origin, "retrofit")
    if command:
        text += " This trains a Gaussian bias on your masks. A gain is not certain, so compare `segmentation/probe`."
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
