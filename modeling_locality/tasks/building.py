"""Building the model that a run trains, and freezing the parts that it does not."""

from collections.abc import Sequence
from itertools import takewhile

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from ..backbones.conversion import Head, convert_checkpoint
from ..backbones.spec import ModelSpec, is_gaussian_bias, label_fields
from ..core.errors import UserError
from ..models import LocalityImageProcessor
from ..training.lora import add_lora
from .settings import Settings


def build_model(
    settings: Settings, head: Head, classes: Sequence[str], **fields: object
) -> tuple[PreTrainedModel, LocalityImageProcessor | None]:
    """Return the model with the config `fields` added, and the processor of the checkpoint that it starts from."""
    run = settings.run
    fields = settings.config | fields
    processor = None
    if run.model is None:
        fields |= label_fields(classes)
        blank = ModelSpec(model_type=run.model_type, fields=fields, tensors={}, auto_class=head.auto_class)
        model = blank.build(may_be_new=lambda name: True)
    else:
        model = convert_checkpoint(run.model, fields, head, classes).model
        processor = model.image_processor
        model.image_processor = None  # the run saves its own
    if model.config.num_channels != 3:
        raise UserError("Images are read as RGB, grey ones too, so `num_channels` must be 3.")
    model.set_attn_implementation(run.attn_implementation)

    if run.trainable in ("head", "head_and_bias"):
        _freeze_backbone(model, except_bias=run.trainable == "head_and_bias")
        return model, processor
    if run.trainable == "lora":
        add_lora(model, run.lora_rank)
        for name, parameter in model.base_model.named_parameters():
            parameter.requires_grad |= is_gaussian_bias(name)
    if run.trainable_blocks:
        _freeze_early_blocks(model.base_model, run.trainable_blocks)
    return model, processor


def _freeze_early_blocks(encoder: PreTrainedModel, trained_blocks: int) -> None:
    blocks = [module for module in encoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    if trained_blocks >= len(blocks):
        return
    # Parameters are listed in the order in which they run, also in Swin, whose merging layers lie between blocks.
    first_trained = next(blocks[-trained_blocks].parameters())
    for parameter in takewhile(lambda parameter: parameter is not first_trained, encoder.parameters()):
        parameter.requires_grad_(False)


def _freeze_backbone(model: PreTrainedModel, except_bias: bool) -> None:
    if except_bias and not model.config.use_gaussian_bias:
        raise UserError("`trainable: head_and_bias` needs `use_gaussian_bias: true`.")
    for name, parameter in model.base_model.named_parameters():
        parameter.requires_grad_(except_bias and is_gaussian_bias(name))
    # Dropout is turned off, so that the head trains on the same features that it gets in evaluation. The config keeps
    # its rates, for anyone who fine-tunes the saved model.
    for module in model.base_model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for rate in ("drop_path_rate", "attention_dropout"):
            if hasattr(module, rate):
                setattr(module, rate, 0.0)
