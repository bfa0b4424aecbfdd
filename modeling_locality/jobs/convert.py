"""`convert` and `add_test_time_registers`."""

import logging
import os
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..backbones.conversion import convert_checkpoint
from ..backbones.loading import ModelSource, announce
from ..core.devices import announce_device, choose_device
from ..core.errors import UserError
from ..core.files import CONFIG_FILE, MODEL_FILES, RUN_FILE
from ..core.locations import is_local_path
from ..core.output_folder import OutputFolder
from ..data.inputs import ImageInput
from ..features.registers import MIN_COSINE, calibrate
from ..reports.card import stage_card
from ..reports.markdown import markdown_table
from ..reports.scores import readout_table
from ..tasks.registry import saved_card_section
from .cures import Cures

logger = logging.getLogger(__name__)


def convert(source: ModelSource, *, output_dir: str | os.PathLike | None = None, **options: Any) -> PreTrainedModel:
    """Read a pretrained model into the matching locality class. A classifier stays a classifier, with its labels.

    An added Gaussian bias is gated, so the outputs stay the same until it is trained. Other options can move them,
    and how far is logged. A tensor left over or left random is an error.

    Args:
        source: A Hub id, a folder or a model: transformers' ViT, DeiT, MAE, DINOv2, DINOv3, CLIP, SigLIP or Swin, a
            timm ViT, the LocAt authors' checkpoints, or ours.
        output_dir: Also save the model here, with its card.
        options: Config fields to change, such as `use_gaussian_bias` or `readout_blocks`; and the command's other
            flags, such as `readout="auto"` or `test_time_registers=True`, with `data`.

    Returns:
        The model. Its preprocessing is `model.image_processor`, which `save_pretrained` saves too.
    """
    cures = Cures(options)
    model = convert_and_cure(source, cures, output_dir)
    if cures.register_outcome:
        logger.warning(cures.register_outcome)
    if cures.readout_choice:
        header, rows = readout_table(cures.readout_choice)
        logger.warning(markdown_table([header, *([str(cell) for cell in row] for row in rows)]))
    return model


def add_test_time_registers(
    model: ModelSource, images: ImageInput, *, min_cosine: float = MIN_COSINE
) -> PreTrainedModel:
    """Return a converted copy of `model` whose high-norm outliers move to a few extra tokens.

    The blocks and neurons are chosen on half of `images`, and the effect on the other half is logged. A model without
    outliers is converted and nothing more.

    Args:
        model: Anything that `convert` reads.
        images: Anything that `analyze` takes as data. Up to 64 are used.
        min_cosine: The least cosine of CLS, or else of the pooled vector, with the original that may be left.
    """
    converted = convert_checkpoint(model, {}).model
    converted.to(next(model.parameters()).device if isinstance(model, nn.Module) else choose_device())
    announce(converted)
    calibrated, outcome = calibrate(converted, images, min_cosine)
    logger.warning(outcome)
    return calibrated


def convert_and_cure(source: ModelSource, cures: Cures, output_dir: str | os.PathLike | None) -> PreTrainedModel:
    output = None if output_dir is None else _folder_for_a_model(output_dir)
    device = choose_device(cures.settings.device) if cures.are_wanted else torch.device("cpu")
    announce_device(device, "float32")
    model = cures.apply(convert_checkpoint(source, cures.config_fields).model.to(device)).cpu()
    if output is not None:
        base_model = source if isinstance(source, str) and not is_local_path(source) else None
        with output.writing("the model") as stage:
            model.save_pretrained(stage)
            stage_card(output, stage, saved_card_section(stage), base_model=base_model)
    return model


def _folder_for_a_model(path: str | os.PathLike) -> OutputFolder:
    output = OutputFolder(path)
    if (output.path / CONFIG_FILE).exists() or (output.path / RUN_FILE).exists():
        raise UserError(f"{path} already holds a model or a run that saving would overwrite. Choose another folder.")
    output.require_free(*MODEL_FILES)
    return output
