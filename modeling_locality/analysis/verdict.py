"""What an analysis means for dense tasks, and what to type. docs/analyze.md states the rules."""

from pathlib import Path
from typing import NamedTuple

from ..core.locations import shell_word
from ..metrics.tokens import FEW_OUTLIERS
from .findings import LOCAL_MAD
from .result import Analysis

LIKE_CLS = 0.8  # the cosine of patches with CLS, in the last block
_MIN_GRID = 8  # on a smaller one, even the next patch is further than `LOCAL_MAD`


class Finding(NamedTuple):
    """`text` gives the figure and what it means. `command` is the cure, where there is one."""

    title: str
    text: str
    command: str = ""


def _outliers(result: Analysis) -> Finding | None:
    summary, layer, origin = result.summary, result.outlier_layer, result.origin
    if summary["max_outlier_fraction"] < FEW_OUTLIERS:
        return None
    title = f"{summary['max_outlier_fraction']:.1%} of its patches are outliers"
    text = (
        "An outlier is a patch whose token has a far larger norm than the others: in block "
        f"{layer + 1} a photo's largest averages {summary['max_patch_norm'][layer]:.0f}, against a median of "
        f"{summary['median_patch_norm'][layer]:.0f}. Such a token holds little of its own patch, so it spots attention "
        "maps and dense features."
    )
    if origin.has_test_time_register:
        return Finding(title, f"{text} Convert the source again with more photos, or with a lower `--min_cosine`.")
    if not origin.converts or result.layouts[0].window:
        return Finding(title, f"{text} `convert` cannot add a register to this family. Prefer a model that has some.")
    text += " A test-time register takes them over untrained. That cleans the maps, and promises no higher score."
    if origin.data is None:
        text += " Replace photos/ with a folder of 16 or more of yours."
    output = shell_word(f"{Path(origin.model).name or 'model'}-clean")
    flags = f"--test_time_registers --data {shell_word(origin.data or 'photos/')} --output_dir {output}"
    return Finding(title, text, f"locality convert {shell_word(origin.model)} {flags}")


def _training_command(result: Analysis, recipe: str) -> str:
    command = f"locality train segmentation/{recipe} --model {shell_word(result.origin.model)} --data my-masks/"
    return command if result.origin.converts else ""


def _no_local_head(result: Analysis) -> Finding | None:
    if result.summary["min_mad"] < LOCAL_MAD or min(result.layouts[0].grid) < _MIN_GRID:
        return None
    text = (
        "MAD is how far a head looks on average, as a share of the image's diagonal. The lowest here is "
        f"{result.summary['min_mad']:.2f}, and a local head has under {LOCAL_MAD}. Nothing then favours a patch's "
        "neighbours, which dense tasks lean on."
    )
    command = "" if result.gaussians else _training_command(result, "retrofit")
    if command:
        text += " This trains a local bias on your masks. Compare it with `segmentation/probe`: a gain is not certain."
    return Finding("None of its heads looks locally", text, command)


def _patches_like_cls(result: Analysis) -> Finding | None:
    cosine = (result.summary["cls_patch_cosine"] or [None])[-1]
    if cosine is None or cosine < LIKE_CLS:
        return None
    text = (
        f"In the last block, a patch's cosine with CLS averages {cosine:.2f}, so patches describe the whole image more "
        "than their own place. A dense head should read earlier blocks too, as this recipe's does."
    )
    return Finding("Its last patches resemble CLS", text, _training_command(result, "fast"))


def _last_block_is_read(result: Analysis) -> Finding | None:
    origin = result.origin
    if not origin.gains_from_readout:
        return None
    text = (
        f"Dense tasks get block {len(result.layouts)} alone, as it is. On the pretrained model of this family that we "
        "measured, earlier blocks or a light smoothing segmented better, with no training. This tries them on your "
        "masks, in place of my-masks/, and keeps one only if it clearly wins."
    )
    output = shell_word(f"{Path(origin.model).name or 'model'}-readout")
    command = f"locality convert {shell_word(origin.model)} --readout auto --data my-masks/ --output_dir {output}"
    return Finding("Another readout may segment better", text, command)


def verdict(result: Analysis) -> list[Finding]:
    """Return the faults, the gravest first, or else one finding that there are none."""
    rules = (_outliers, _last_block_is_read, _no_local_head, _patches_like_cls)
    found = list(filter(None, (rule(result) for rule in rules)))
    text = (
        f"Outliers, the patches whose tokens have a far larger norm than the others, are "
        f"{result.summary['max_outlier_fraction']:.2%} of its patches. Its most local head has a MAD of "
        f"{result.summary['min_mad']:.3f}, which is how far it looks on average, as a share of the image's diagonal. "
        "There is nothing here to cure."
    )
    return found or [Finding("It looks healthy", text)]
