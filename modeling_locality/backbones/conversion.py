"""Any supported checkpoint as one of our models, with options added."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..data.records import distinct_names
from ..models import LocalityImageProcessor
from ..models.configuration_base import as_pair
from ..models.modeling_base import ClassificationModel
from ..transforms.processors import at_size, with_fixed_size
from .drift import Drift, measure_drift, relative_change, sample_pixels
from .families.locality import is_ours
from .family import Family
from .loading import ModelSource, Pretrained, load_pretrained
from .options import changes_pooled_width, with_options
from .registry import require_family
from .spec import ModelSpec, is_gaussian_bias, is_head, label_fields, label_names

logger = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True, frozen=True)
class Head:
    """The head that a task puts on an encoder.

    Attributes:
        auto_class: The Auto class of transformers that builds a model with it.
        fields: The config fields that shape it. A source's head is kept only if these, and its classes, are the same.
        reads_pooled: Whether it reads the pooled vector. If not, a pooling head's weights would be dead.
    """

    auto_class: str
    fields: tuple[str, ...] = ()
    reads_pooled: bool = True


@dataclasses.dataclass
class Conversion:
    model: PreTrainedModel
    drift: Drift | None  # None for a plain copy of one of our models, where nothing is measured

    @property
    def processor(self) -> LocalityImageProcessor:
        return self.model.image_processor


def convert_checkpoint(
    source: ModelSource, options: Mapping[str, object], head: Head | None = None, classes: Sequence[str] = ()
) -> Conversion:
    """Read `source` and apply `options`. With `head`, the result has that head for `classes`, and else the source's."""
    pretrained = load_pretrained(source)
    original, faithful, drift = faithful_copy(pretrained)
    processor, config = pretrained.processor, faithful.config

    spec = with_options(original, options if head is None else {**_without_unused_parts(config, head), **options})
    has_new_head = head is not None and not _is_same_head(original, config, options, head, classes)
    if head is not None and has_new_head:
        _replace_head(spec, head, classes, options)
    if "classifier.weight" in spec.tensors:
        _require_same_pooled_width(config.pooling, str(options.get("pooling", config.pooling)))

    def may_be_new(name: str) -> bool:
        return (has_new_head and is_head(name)) or (not config.use_gaussian_bias and is_gaussian_bias(name))

    model = faithful
    if options or head is not None:
        model = spec.build(may_be_new)
        if "image_size" in options and processor.tile_size is None:
            processor = at_size(processor, as_pair(model.config.image_size))
        pixel_values = sample_pixels(with_fixed_size(processor, model.config.image_size), config.num_channels)
        drift = measure_drift(faithful, model, pixel_values)
        if has_new_head:
            drift = dataclasses.replace(drift, logits=None)
        if head is not None and not head.reads_pooled:
            drift = dataclasses.replace(drift, pooled=None)
    for note in spec.notes:
        logger.warning(note)
    if drift is not None:
        logger.log(logging.WARNING if drift.has_moved else logging.INFO, str(drift))
    model.image_processor = processor
    return Conversion(model, drift)


def _without_unused_parts(config: PreTrainedConfig, head: Head) -> dict[str, object]:
    options: dict[str, object] = {}
    if getattr(config, "projection_dim", None):
        options["projection_dim"] = None
    if config.pooling == "attention" and not head.reads_pooled:
        options["pooling"] = "mean"
    return options


def _is_same_head(
    spec: ModelSpec, config: PreTrainedConfig, options: Mapping[str, object], head: Head, classes: Sequence[str]
) -> bool:
    changes = [name for name in head.fields if name in options and options[name] != getattr(config, name)]
    has_same_classes = distinct_names(label_names(config)) == list(classes)
    return spec.auto_class == head.auto_class and has_same_classes and not changes


def _replace_head(spec: ModelSpec, head: Head, classes: Sequence[str], options: Mapping[str, object]) -> None:
    if spec.has_head:
        spec.notes.append("Replaced the source's head with a new one.")
    spec.tensors = {name: tensor for name, tensor in spec.tensors.items() if not is_head(name)}
    spec.fields |= label_fields(classes) | {"problem_type": options.get("problem_type")}
    spec.auto_class = head.auto_class


def _require_same_pooled_width(old: str, new: str) -> None:
    if changes_pooled_width(old, new):
        raise UserError(
            f"The classifier was trained on `{old}` pooling, and `{new}` gives it a vector of another width. To "
            f"train a new head, use `locality train classification/finetune --model SOURCE --pooling {new}`."
        )


def faithful_copy(pretrained: Pretrained) -> tuple[ModelSpec, PreTrainedModel, Drift | None]:
    """Return the source in our names, our model of it, and for another's model how close their outputs are."""
    family = require_family(pretrained.model, "convert")
    spec = family.spec(pretrained.model)
    spec.fields["problem_type"] = getattr(getattr(pretrained.model, "config", None), "problem_type", None)
    with torch.random.fork_rng(devices=[]):
        model = spec.build()
    return spec, model, None if is_ours(pretrained.model) else _require_same_outputs(family, pretrained, model)


def copy_with_options(model: PreTrainedModel, options: Mapping[str, object]) -> PreTrainedModel:
    """Copy one of our models with other options, none of which may need new weights."""
    spec = require_family(model, "convert").spec(model)
    changed = with_options(spec, {"problem_type": model.config.problem_type, **options}).build()
    changed.image_processor = model.image_processor
    return changed


def _require_same_outputs(family: Family, source: Pretrained, model: PreTrainedModel) -> Drift:
    """Sources have variants that their tensors do not show, such as another activation. Running both finds them."""
    config = model.config
    processor = with_fixed_size(source.processor, config.image_size)
    pixel_values = sample_pixels(processor, config.num_channels, family.check_size(config))[:1]
    given = to_model(pixel_values, source.model)
    pooled = logits = None
    with evaluating(source.model), evaluating(model):
        outputs = model.base_model(pixel_values)
        expected = family.last_hidden_state(source.model, given).reshape(outputs.last_hidden_state.shape)
        if isinstance(model, ClassificationModel):  # its logits show how it pools
            logits = relative_change(family.logits(source.model, given), model.classifier(outputs.pooler_output))
        else:
            vectors = family.pooled_outputs(source.model, given)
            pooled = max(relative_change(vector, outputs[name]) for name, vector in vectors.items())
    drift = Drift(relative_change(expected, outputs.last_hidden_state), pooled, logits)
    for name, error in drift.parts.items():
        if not error <= (1e-3 if given.dtype == torch.float32 else 0.1):
            raise UserError(
                f"Cannot convert {source.name}: it has a variation that our model lacks (outputs differ by "
                f"{error:.1%}, in the {name})."
            )
    return drift
