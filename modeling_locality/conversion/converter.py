"""`convert`: any supported checkpoint as one of our models, with options added."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError, as_user_error
from ..inference.devices import evaluating, to_model
from ..models import LocalityImageProcessor
from ..models.configuration_base import as_pair
from .additions import NEW_BIAS_TENSORS, option_types, with_options
from .drift import Drift, measure_drift, relative_change, sample_pixels
from .from_swin import import_swin
from .from_timm import import_timm
from .from_transformers import MODEL_TYPES, import_transformers
from .imported import Imported, is_head, label_fields, label_names, named_tensors
from .preprocessing import at_size, with_fixed_size
from .pretrained import ModelSource, Pretrained, is_ours, load_pretrained, timm_config, timm_model

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Conversion:
    model: Any
    drift: Drift

    @property
    def processor(self) -> LocalityImageProcessor:
        return self.model.image_processor

    def save(self, folder: str | os.PathLike) -> None:
        require_no_model(Path(folder))
        self.model.save_pretrained(folder)


def require_no_model(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("config.json")) or any(folder.glob("*.py")):
        raise UserError(f"{folder} already holds a model or code that saving would overwrite. Choose another folder.")


def convert(source: ModelSource, *, output_dir: str | os.PathLike | None = None, **options: Any) -> Any:
    """Read a pretrained model into the matching locality class (a classifier stays a classifier), with its labels.

    Its preprocessing is `model.image_processor`, which `save_pretrained` saves too.

    An added Gaussian bias is gated, so the outputs stay the same until it is trained. Other options can move them,
    and how far is logged. A tensor left over or left random is an error.

    Args:
        source: A Hub id, a folder or a model: transformers' ViT, DINOv2, CLIP or Swin, a timm ViT, the LocAt
            authors' checkpoints, or ours.
        output_dir: Also save the model here.
        options: Config fields to change, such as `use_gaussian_bias`, `pooling` or `num_register_tokens`.
    """
    conversion = convert_checkpoint(source, options)
    if output_dir is not None:
        conversion.save(output_dir)
    return conversion.model


def convert_checkpoint(
    source: ModelSource, options: Mapping[str, Any], task: str | None = None, classes: Sequence[str] | None = None
) -> Conversion:
    """With `classes`, the result is a model for `task`; the source's head is kept only if it is that very head."""
    pretrained = load_pretrained(source)
    imported, faithful = _faithful_copy(pretrained)
    processor, config = pretrained.processor, faithful.config

    changed = with_options(imported, options)
    may_be_new = None if config.use_gaussian_bias else NEW_BIAS_TENSORS
    if classes is not None:
        head_options = ("segmentation_head", "out_indices") if task == "segmentation" else ("pooling",)
        is_same_head = (imported.task, label_names(config)) == (task, list(classes)) and all(
            options.get(name, getattr(config, name)) == getattr(config, name) for name in head_options
        )
        if not is_same_head:
            changed.notes += ["Replaced the source's head with a new one."] * any(map(is_head, changed.tensors))
            changed.tensors = {name: tensor for name, tensor in changed.tensors.items() if not is_head(name)}
            changed.fields |= label_fields(classes) | {"problem_type": None}
            changed.task = task
            may_be_new = "|".join(filter(None, [may_be_new, r"^(classifier|segmentation_head)\."]))

    if changed.task == "classification" and any(map(is_head, changed.tensors)):
        _require_same_pooled_width(config.pooling, options.get("pooling", config.pooling))

    model, drift = faithful, Drift(0.0, 0.0, 0.0 if imported.task == "classification" else None)
    if options or classes is not None:
        model = changed.build(may_be_new)
        if "image_size" in options and processor.tile_size is None:
            processor = at_size(processor, as_pair(options["image_size"]))
        pixel_values = sample_pixels(with_fixed_size(processor, model.config.image_size), config.num_channels)
        drift = measure_drift(faithful, model, pixel_values)
        if classes is not None and not is_same_head:
            drift = dataclasses.replace(drift, logits=None)
    for note in changed.notes:
        logger.warning(note)
    has_moved = any(value and value > 1e-4 for value in dataclasses.astuple(drift))
    logger.log(logging.WARNING if has_moved else logging.INFO, str(drift))
    model.image_processor = processor
    return Conversion(model, drift)


def _require_same_pooled_width(old: str, new: str) -> None:
    if (old == "cls_mean") != (new == "cls_mean"):
        raise UserError(
            f"The classifier was trained on `{old}` pooling, and `{new}` gives it a vector of another width. To "
            f"train a new head, use `locality train classification/finetune --model SOURCE --pooling {new}`."
        )


def load_task_model(source: ModelSource) -> tuple[Any, LocalityImageProcessor]:
    """A classifier or a segmenter, converted if it is not ours, with its processor."""
    pretrained = load_pretrained(source)
    model = pretrained.model if is_ours(pretrained.model) else _faithful_copy(pretrained)[1]
    if not hasattr(model, "classifier") and not hasattr(model, "segmentation_head"):
        raise UserError(
            f"{pretrained.name} has no classifier or segmentation head. Train one with `locality train`, or score its "
            "features with `locality evaluate --protocol`."
        )
    return model, pretrained.processor


def _faithful_copy(pretrained: Pretrained) -> tuple[Imported, Any]:
    imported = _import(pretrained.model)
    with as_user_error(f"Cannot convert {pretrained.name}"), torch.random.fork_rng(devices=[]):
        model = imported.build()
    if not is_ours(pretrained.model):
        _require_same_outputs(pretrained, model, with_fixed_size(pretrained.processor, model.config.image_size))
    return imported, model


def restate(model: Any, options: Mapping[str, Any]) -> Any:
    """A copy of one of our models with other options, none of which may need new weights."""
    restated = with_options(_import_ours(model), options).build()
    restated.image_processor = model.image_processor
    return restated


def _import(model: Any) -> Imported:
    if is_ours(model):
        return _import_ours(model)
    if (inner := timm_model(model)) is not None:
        cfg = timm_config(model)
        if inner is not model and getattr(inner, "num_classes", 0) == model.config.num_labels:
            names = label_names(model.config)
            cfg |= {} if names[:1] == ["LABEL_0"] else {"label_names": names}
        return import_timm(inner, cfg)
    model_type = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if model_type == "swin":
        return import_swin(model)
    if model_type == "deit":
        raise UserError("Cannot convert a distilled DeiT, which has a second class token. `analyze` takes it.")
    if model_type not in MODEL_TYPES:
        raise UserError(
            f"Cannot convert a {model_type} model. `convert` reads transformers' ViT, DINOv2, CLIP and Swin, "
            "timm's ViTs, and LocAt and locality checkpoints."
        )
    return import_transformers(model)


def _import_ours(model: Any) -> Imported:
    config = model.config
    fields = {name: getattr(config, name) for name in option_types(type(config))} | label_fields(label_names(config))
    tasks = {"classifier": "classification", "segmentation_head": "segmentation", "num_features": "backbone"}
    task = next((task for attribute, task in tasks.items() if hasattr(model, attribute)), None)
    return Imported(model_type=config.model_type, fields=fields, tensors=named_tensors(model), task=task)


def _require_same_outputs(source: Pretrained, model: Any, processor: LocalityImageProcessor) -> None:
    """Sources have variants that their tensors do not show, such as another activation. Running both finds them."""
    config = model.config
    inner = timm_model(source.model)
    tower = inner or getattr(source.model, "vision_model", source.model).base_model
    is_flexible = inner is None and tower.config.model_type.startswith("dinov2")
    pixel_values = sample_pixels(processor, config.num_channels, None if is_flexible else config.image_size)[:1]
    with evaluating(source.model), torch.no_grad():
        given = to_model(pixel_values, tower)
        expected = inner.forward_features(given) if inner else tower(given, return_dict=True).last_hidden_state
        if hasattr(tower, "post_layernorm"):
            expected = tower.post_layernorm(expected)
        actual = model.base_model(pixel_values).last_hidden_state
    error = relative_change(expected.reshape(actual.shape), actual)
    if not error <= (1e-3 if given.dtype == torch.float32 else 0.1):
        raise UserError(
            f"Cannot convert {source.name}: it has a variation that our model lacks (outputs differ by {error:.1%})."
        )
