"""From a recipe to its data, model, processor and collator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..conversion.converter import convert_checkpoint
from ..conversion.imported import Imported, is_head, label_fields
from ..conversion.preprocessing import at_size, color_settings, cropping_processor, scaling_processor, with_fixed_size
from ..data.collation import checked_size, output_size
from ..data.cutmix import CutMixCollator
from ..data.loading import Data, load_for_pretraining, load_labelled
from ..data.mask_collator import MaskCollator
from ..data.options import MaskOptions
from ..data.views import MultiCropCollator
from ..errors import UserError
from ..models import LocalityImageProcessor
from ..models.configuration_base import as_pair
from ..models.losses import IGNORE
from .dino_trainer import DinoTrainer
from .distillation import Dino, DinoOptions
from .recipe import Recipe
from .trainer import LocalityTrainer


@dataclasses.dataclass
class Setup:
    data: Data
    model: Any
    collator: Any
    trainer_class: type[LocalityTrainer] = LocalityTrainer


def build_model(
    recipe: Recipe, task: str | None, classes: Sequence[str], **fields: Any
) -> tuple[Any, LocalityImageProcessor | None]:
    """The model, and the processor of the checkpoint that it starts from."""
    fields = recipe.given("config") | fields
    if recipe["model"] is None:
        processor = None
        blank = Imported(model_type=recipe["model_type"], fields=fields | label_fields(classes), tensors={}, task=task)
        model = blank.build(may_be_new=".")
    else:
        conversion = convert_checkpoint(recipe["model"], fields, task, classes)
        model, processor = conversion.model, conversion.processor
        model.image_processor = None  # the run saves its own
    if model.config.num_channels != 3:
        raise UserError("Images are read as RGB, grey ones too, so `num_channels` must be 3.")
    if recipe["trainable"] == "head_and_bias" and not model.config.use_gaussian_bias:
        raise UserError("`trainable: head_and_bias` needs `use_gaussian_bias: true`.")
    model.set_attn_implementation(recipe["attn_implementation"])
    for name, parameter in model.named_parameters():
        is_bias = ".gaussian." in name and recipe["trainable"] == "head_and_bias"
        parameter.requires_grad_(recipe["trainable"] == "all" or is_head(name) or is_bias)
    return model, processor


def _require_whole_patch(crop_size: int | Sequence[int], model: Any) -> None:
    if min(as_pair(crop_size)) < model.config.patch_size:
        raise UserError(f"A crop size of {crop_size} is smaller than the model's patch ({model.config.patch_size}).")


def cropping_processor_for(
    recipe: Recipe, model: Any, inherited: LocalityImageProcessor | None
) -> LocalityImageProcessor:
    """From scratch it crops to `image_size`. A pretrained model keeps its framing, at `crop_size` if set."""
    ratio = recipe["eval_crop_ratio"]
    if ratio is not None and not 0 < ratio <= 1:
        raise UserError(f"`eval_crop_ratio` must be above 0 and at most 1; got {ratio}.")
    if inherited is None:
        return cropping_processor(model.config.image_size, ratio or 1.0)
    inherited = with_fixed_size(inherited, model.config.image_size)
    size = checked_size("crop_size", recipe["crop_size"] or output_size(inherited) or model.config.image_size)
    if ratio is None and inherited.tile_size is None:
        return at_size(inherited, size)
    return cropping_processor(size, ratio or 1.0, **color_settings(inherited))


def set_up_classification(recipe: Recipe) -> Setup:
    data = load_labelled(recipe.data_options())
    model, inherited = build_model(recipe, "classification", data.class_names)
    processor = cropping_processor_for(recipe, model, inherited)
    _require_whole_patch(recipe["crop_size"] or model.config.image_size, model)
    collator = CutMixCollator(len(data.class_names), image_processor=processor, **recipe.given(CutMixCollator))
    return Setup(data, model, collator)


def set_up_segmentation(recipe: Recipe) -> Setup:
    options = recipe.given(MaskCollator)
    data = load_labelled(recipe.data_options(), MaskOptions(**recipe.given(MaskOptions)))
    assert data.mask_format is not None
    # For those who train the saved model further on the same masks, as they are stored.
    ignored = [value for value in data.mask_format.ignored if value >= len(data.class_names)]
    ignore_index = (
        recipe["ignore_index"] if recipe["ignore_index"] in ignored else 255 if len(data.class_names) < 256 else IGNORE
    )
    model, inherited = build_model(recipe, "segmentation", data.class_names, semantic_loss_ignore_index=ignore_index)
    if not model.segmentation_head.reads_normalized:
        model.base_model.layernorm.requires_grad_(False)  # unused, which DDP would otherwise wait for
    crop_size = as_pair(options.pop("crop_size", None) or model.config.image_size)
    mask_options = dataclasses.asdict(data.mask_format)
    processor = scaling_processor(recipe["input_size"], inherited, tile_size=list(crop_size), mask_options=mask_options)
    return Setup(data, model, MaskCollator(image_processor=processor, crop_size=crop_size, **options))


def set_up_dino(recipe: Recipe) -> Setup:
    options, views = DinoOptions(**recipe.given(DinoOptions)), recipe.given(MultiCropCollator)
    if recipe["trainable"] != "all":
        raise UserError("DINO trains the whole backbone, so `trainable` must be all.")
    data = load_for_pretraining(recipe.data_options())
    encoder, inherited = build_model(recipe, None, [])
    processor = cropping_processor_for(recipe, encoder, inherited)
    views["crop_size"] = recipe["crop_size"] or output_size(processor)
    for size in (views["crop_size"], recipe["local_crop_size"]):
        _require_whole_patch(size, encoder)
    return Setup(data, Dino(encoder, options), MultiCropCollator(image_processor=processor, **views), DinoTrainer)


SET_UP = {"dino": set_up_dino, "classification": set_up_classification, "segmentation": set_up_segmentation}
