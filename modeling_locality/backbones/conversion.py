"""Converts any supported checkpoint into one of our models, with new options or a new head."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..data.records import distinct_names
from ..models import ClassificationModel, LocalityImageProcessor, as_pair
from ..transforms.processors import at_size, with_fixed_size
from .drift import Drift, full_precision, measure_drift, relative_change, sample_pixels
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
        auto_class: The Auto class of transformers that builds a model with this head.
        fields: The config fields that shape the head. A source keeps its head only if these and its classes match.
        reads_pooled: Whether the head reads the pooled vector. If not, an attention-pooling head is dropped.
    """

    auto_class: str
    fields: tuple[str, ...] = ()
    reads_pooled: bool = True


@dataclasses.dataclass
class Conversion:
    model: PreTrainedModel
    processor: LocalityImageProcessor
    drift: Drift | None  # Nothing is measured for an unchanged copy of one of our models.


def convert_checkpoint(
    source: ModelSource, options: Mapping[str, object], head: Head | None = None, classes: Sequence[str] = ()
) -> Conversion:
    """Load `source` and change the config fields in `options`. With `head`, the result has that head for `classes`."""
    pretrained = load_pretrained(source)
    original, copy, drift = faithful_copy(pretrained)
    processor = pretrained.processor
    config = copy.config

    spec = with_options(original, _options_that_drop_unused_parts(config, head) | dict(options))
    has_new_head = head is not None and not _is_same_head(original, config, options, head, classes)
    if head is not None and has_new_head:
        spec.drop_head()
        spec.fields |= label_fields(classes) | {"problem_type": options.get("problem_type")}
        spec.auto_class = head.auto_class
    pooling = str(options.get("pooling", config.pooling))
    if "classifier.weight" in spec.tensors and changes_pooled_width(config.pooling, pooling):
        raise UserError(
            f"The classifier was trained on `{config.pooling}` pooling, and `{pooling}` gives it a vector of another "
            f"width. `locality train classification/finetune --model SOURCE --pooling {pooling}` trains a new head."
        )

    def may_be_new(name: str) -> bool:
        return (has_new_head and is_head(name)) or (not config.use_gaussian_bias and is_gaussian_bias(name))

    model = copy
    if options or head is not None:
        model = spec.build(may_be_new)
        if "image_size" in options and processor.tile_size is None:
            processor = at_size(processor, as_pair(model.config.image_size))
        pixel_values = sample_pixels(with_fixed_size(processor, model.config.image_size), config.num_channels)
        drift = measure_drift(copy, model, pixel_values)
        if has_new_head:
            drift.logits = None
        if head is not None and not head.reads_pooled:
            drift.pooled = None
    for note in spec.notes:
        logger.warning(note)
    if drift is not None:
        logger.log(logging.WARNING if max(drift.parts.values()) > 1e-4 else logging.INFO, str(drift))
    model.image_processor = processor
    return Conversion(model, processor, drift)


def _options_that_drop_unused_parts(config: PreTrainedConfig, head: Head | None) -> dict[str, object]:
    options: dict[str, object] = {}
    if head and getattr(config, "projection_dim", None):
        options["projection_dim"] = None
    if head and config.pooling == "attention" and not head.reads_pooled:
        options["pooling"] = "mean"
    return options


def _is_same_head(
    spec: ModelSpec, config: PreTrainedConfig, options: Mapping[str, object], head: Head, classes: Sequence[str]
) -> bool:
    if spec.auto_class != head.auto_class or distinct_names(label_names(config)) != list(classes):
        return False
    return all(options[name] == getattr(config, name) for name in options.keys() & head.fields)


def faithful_copy(pretrained: Pretrained) -> tuple[ModelSpec, PreTrainedModel, Drift | None]:
    """Return the source's spec, our model built from it, and for a foreign source the drift between the two."""
    family = require_family(pretrained.model, "convert")
    spec = family.spec(pretrained.model)
    spec.fields["problem_type"] = getattr(pretrained.config, "problem_type", None)
    with torch.random.fork_rng(devices=[]):
        model = spec.build()
    if is_ours(pretrained.model):
        return spec, model, None
    return spec, model, _require_same_outputs(family, pretrained, model)


def copy_with_options(model: PreTrainedModel, options: Mapping[str, object]) -> PreTrainedModel:
    """Copy one of our models with other options, none of which may need new weights."""
    spec = require_family(model, "convert").spec(model)
    changed = with_options(spec, {"problem_type": model.config.problem_type, **options}).build()
    changed.image_processor = model.image_processor
    return changed


def _require_same_outputs(family: Family, source: Pretrained, copy: PreTrainedModel) -> Drift:
    """Run both models on the source's device, to find variations that no tensor shows, such as another activation."""
    config = copy.config
    pixel_values = sample_pixels(with_fixed_size(source.processor, config.image_size), config.num_channels)[:1]
    if family.checks_at_config_size:
        pixel_values = F.interpolate(pixel_values, as_pair(config.image_size), mode="bilinear")
    given = to_model(pixel_values, source.model)
    with evaluating(source.model), evaluating(copy), full_precision(given.device):
        outputs = copy.to(given.device).base_model(pixel_values.to(given.device))
        expected = family.last_hidden_state(source.model, given).reshape(outputs.last_hidden_state.shape)
        drift = Drift(relative_change(expected, outputs.last_hidden_state))
        if isinstance(copy, ClassificationModel):  # Equal logits imply equal pooling.
            answer = source.model(given)
            logits = answer if isinstance(answer, Tensor) else answer[0]
            drift.logits = relative_change(logits, copy.classifier(outputs.pooler_output))
        else:
            vectors = family.pooled_outputs(source.model, given)
            drift.pooled = max(relative_change(vector, outputs[name]) for name, vector in vectors.items())
    copy.cpu()
    tolerance = 1e-3 if given.dtype == torch.float32 else 0.1  # A half-precision source rounds at every layer.
    for name, error in drift.parts.items():
        if not error <= tolerance:
            raise UserError(
                f"Cannot convert {source.name}: it has a variation that our model lacks (outputs differ by "
                f"{error:.1%}, in the {name})."
            )
    return drift
