"""The model that a recipe asks for."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from ..backbones.conversion import Head, convert_checkpoint
from ..backbones.spec import ModelSpec, is_gaussian_bias, label_fields
from ..core.errors import UserError
from ..models import LocalityImageProcessor
from .task import Settings


def build_model(
    settings: Settings, head: Head, classes: Sequence[str], **fields: object
) -> tuple[PreTrainedModel, LocalityImageProcessor | None]:
    """Return the model with the config `fields` added, and the processor of the checkpoint that it starts from."""
    fields = settings.given("config") | fields
    if settings["model"] is None:
        fields |= label_fields(classes)
        blank = ModelSpec(model_type=settings["model_type"], fields=fields, tensors={}, auto_class=head.auto_class)
        model, processor = blank.build(may_be_new=lambda name: True), None
    else:
        conversion = convert_checkpoint(settings["model"], fields, head, classes)
        model, processor = conversion.model, conversion.processor
        model.image_processor = None  # the run saves its own
    if model.config.num_channels != 3:
        raise UserError("Images are read as RGB, grey ones too, so `num_channels` must be 3.")
    model.set_attn_implementation(settings["attn_implementation"])
    if settings["trainable"] != "all":
        _freeze_backbone(model, except_bias=settings["trainable"] == "head_and_bias")
    return model, processor


def _freeze_backbone(model: PreTrainedModel, except_bias: bool) -> None:
    if except_bias and not model.config.use_gaussian_bias:
        raise UserError("`trainable: head_and_bias` needs `use_gaussian_bias: true`.")
    for name, parameter in model.base_model.named_parameters():
        parameter.requires_grad_(except_bias and is_gaussian_bias(name))
    # Frozen weights need no regularising, and the head should learn from the features that it will be given.
    # The config keeps its rates, for whoever trains the saved model further.
    for module in model.base_model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for rate in ("drop_path_rate", "attention_dropout"):
            if hasattr(module, rate):
                setattr(module, rate, 0.0)
