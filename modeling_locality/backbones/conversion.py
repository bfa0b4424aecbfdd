"""Converts any supported checkpoint into one of our models, with new options or a new head, and checks the copy."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.compat import replaced
from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..data.decoding.photos import read_photo
from ..data.records import distinct_names
from ..data.sources.demo import read_demo
from ..models import ClassificationModel, LocalityImageProcessor, SegmentationModel, as_pair
from ..transforms.processors import at_size, cropping_processor, with_fixed_size
from .adapters import without_adapter
from .families.locality import is_ours
from .family import Family
from .loading import ModelSource, Pretrained, load_pretrained
from .options import changes_pooled_width, with_options
from .registry import require_family
from .spec import ModelSpec, is_gaussian_bias, is_head, label_fields, label_names

logger = logging.getLogger(__name__)

Drift = dict[str, float]  # the relative L2 change of the patch tokens, the pooled vector and the logits


@dataclasses.dataclass(kw_only=True, frozen=True)
class Head:
    """The head that a task puts on an encoder. A source keeps its own head only if `fields` and the classes match."""

    auto_class: str  # the Auto class of transformers that builds a model with this head
    fields: tuple[str, ...] = ()  # the config fields that shape the head
    reads_pooled: bool = True  # whether the head reads the pooled vector; if not, an attention-pooling head is dropped


@dataclasses.dataclass
class Conversion:
    model: PreTrainedModel
    drift: Drift | None  # Nothing is measured for an unchanged copy of one of our models.


def convert_checkpoint(
    source: ModelSource | Pretrained,
    options: Mapping[str, object],
    head: Head | None = None,
    classes: Sequence[str] = (),
) -> Conversion:
    """Load `source` and change the config fields in `options`. With `head`, the result has that head for `classes`."""
    pretrained = source if isinstance(source, Pretrained) else load_pretrained(source)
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
        pixel_values = sample_pixels(processor, model.config)
        drift = _measure_drift(copy, model, pixel_values)
        if has_new_head:
            drift.pop("logits", None)
        if head is not None and not head.reads_pooled:
            drift.pop("pooled vector", None)
    for note in spec.notes:
        logger.warning(note)
    if drift is not None:
        level = logging.WARNING if max(drift.values()) > 1e-4 else logging.INFO
        changes = ", ".join(f"{name} {change:.2g}" for name, change in drift.items())
        logger.log(level, f"Relative change of the outputs on sample photos: {changes}.")
    model.image_processor = processor
    return Conversion(model, drift)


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
    whole = without_adapter(pretrained.model)
    family = require_family(whole)
    pretrained = dataclasses.replace(pretrained, model=family.convertible_part(whole))
    spec = family.spec(pretrained.model)
    if pretrained.model is not whole:
        spec.notes.append(f"Kept only the vision tower of this {type(whole).__name__}.")
    spec.fields["problem_type"] = getattr(pretrained.config, "problem_type", None)
    with torch.random.fork_rng(devices=[]):
        model = spec.build()
    if is_ours(pretrained.model):
        return spec, model, None
    return spec, model, _require_same_outputs(family, pretrained, model)


def copy_with_options(model: PreTrainedModel, options: Mapping[str, object]) -> PreTrainedModel:
    """Copy one of our models with other options, none of which may need new weights."""
    spec = require_family(model).spec(model)
    changed = with_options(spec, {"problem_type": model.config.problem_type, **options}).build()
    changed.image_processor = model.image_processor
    return changed


def _require_same_outputs(family: Family, source: Pretrained, copy: PreTrainedModel) -> Drift:
    """Run both models on the source's device, to find variations that no tensor shows, such as another activation."""
    config = copy.config
    pixel_values = sample_pixels(source.stored_processor or cropping_processor(source.image_size), config)[:1]
    if family.checks_at_config_size:
        pixel_values = F.interpolate(pixel_values, as_pair(config.image_size), mode="bilinear")
    given = to_model(pixel_values, source.model)
    with evaluating(source.model), evaluating(copy), _full_precision(given.device):
        outputs = copy.to(given.device).base_model(pixel_values.to(given.device))
        expected = family.last_hidden_state(source.model, given).reshape(outputs.last_hidden_state.shape)
        drift = {"patch tokens": _relative_change(expected, outputs.last_hidden_state)}
        if isinstance(copy, ClassificationModel):  # Equal logits imply equal pooling.
            answer = source.model(given)
            logits = answer if isinstance(answer, Tensor) else answer[0]
            drift["logits"] = _relative_change(logits, copy.classifier(outputs.pooler_output))
        else:
            vectors = family.pooled_outputs(source.model, given)
            drift["pooled vector"] = max(_relative_change(vector, outputs[name]) for name, vector in vectors.items())
    copy.cpu()
    tolerance = 1e-3 if given.dtype == torch.float32 else 0.1  # A half-precision source rounds at every layer.
    for name, error in drift.items():
        if not error <= tolerance:
            raise UserError(
                f"Cannot convert {source.name}: it has a variation that our model lacks (outputs differ by "
                f"{error:.1%}, in the {name})."
            )
    return drift


def _relative_change(before: Tensor, after: Tensor) -> float:
    return float((after.float() - before.float()).norm() / before.float().norm().clamp_min(1e-12))


def sample_pixels(processor: LocalityImageProcessor, config: PreTrainedConfig) -> Tensor:
    """Return the demo photos as `pixel_values` of one size, with their colours repeated up to the model's channels."""
    photos = [read_photo(record) for record in read_demo("demo:photos").splits["test"]]
    pixel_values = with_fixed_size(processor, config.image_size)(photos, return_tensors="pt").pixel_values
    return pixel_values[:, torch.arange(config.num_channels) % 3]


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32 inside a `with` block. cuDNN uses TF32 by default, which moves outputs by up to 1%."""
    backends: Any = torch.backends
    mkldnn = backends.mkldnn
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        # The global setting comes first. An operation that inherits it is then left alone, and goes on inheriting it.
        for owner in (backends, backends.cuda.matmul, backends.cudnn.conv, mkldnn.matmul, mkldnn.conv):
            if owner.fp32_precision != "ieee":
                stack.enter_context(replaced(owner, "fp32_precision", "ieee"))
        yield


def _measure_drift(before: PreTrainedModel, after: PreTrainedModel, pixel_values: Tensor) -> Drift:
    """Compare two of our models on one batch, in the outputs that both have with one shape."""
    old = _outputs(before, pixel_values)
    drift = {}
    for name, new in _outputs(after, pixel_values).items():
        if name in old and old[name].shape == new.shape:
            drift[name] = _relative_change(old[name], new)
    return drift


def _outputs(model: PreTrainedModel, pixel_values: Tensor) -> dict[str, Tensor]:
    pixel_values = to_model(pixel_values, model)
    with evaluating(model):
        encoded = model.base_model(pixel_values, return_dict=True)
        patch_tokens = encoded.last_hidden_state[:, model.config.num_prefix_tokens :]
        outputs = {"patch tokens": patch_tokens, "pooled vector": encoded.pooler_output}
        if isinstance(model, ClassificationModel):
            outputs["logits"] = model(pixel_values, return_dict=True).logits
        elif isinstance(model, SegmentationModel):
            outputs["logits"] = model(pixel_values, upsample_logits=False, return_dict=True).logits
    return outputs
