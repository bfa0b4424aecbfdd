"""Removing outlier tokens without training ("Vision Transformers Don't Need Trained Registers", arXiv 2506.08010).

A few MLP neurons create the outliers. Sending their peak activation to one extra token moves the outliers there.
Ours is the search: neurons are added in rounds, each scored on the outliers that the earlier ones left.
"""

import dataclasses
import logging
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..backbones.conversion import copy_with_options
from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..data.decoding.photos import Intensity
from ..data.inputs import ImageInput, find_images
from ..metrics.locality_accumulator import late_layers
from ..metrics.tokens import FEW_OUTLIERS, OutlierRule, token_norms
from ..transforms.processors import with_fixed_size

logger = logging.getLogger(__name__)

MAX_IMAGES = 64  # half to calibrate on, half to check on
MIN_COSINE = 0.975  # of CLS to the original, on the calibration images
_GONE = 0.0002
_ROUNDS = (5, 5, 5, 5, 10, 10, 10, 15, 15, 20)  # neurons added in each
_BATCH_SIZE = 4


@dataclasses.dataclass
class _Pass:
    outliers: Tensor  # (layers, images, patches) booleans
    cls: Tensor
    scores: Tensor  # (layers, neurons): mean |activation| at outliers, less that at the other patches

    @property
    def fraction(self) -> float:
        return max(late_layers(self.outliers.float().mean((1, 2)).tolist()))

    @property
    def onset(self) -> int:
        """The block in which the outliers of the later blocks first appear."""
        counts = (self.outliers & _late_outliers(self.outliers)).sum((1, 2)).tolist()
        layer = max(late_layers(list(range(len(counts)))), key=counts.__getitem__)
        peak = counts[layer]
        while layer and 2 * counts[layer - 1] >= peak:
            layer -= 1
        return layer

    def cosine(self, other: "_Pass") -> float:
        return float(F.cosine_similarity(self.cls, other.cls).mean())


def _late_outliers(outliers: Tensor) -> Tensor:
    return torch.stack(late_layers(list(outliers))).any(0)


def _run(model: PreTrainedModel, pixel_values: Tensor) -> _Pass:
    encoder, prefix = model.base_model, model.config.num_prefix_tokens
    mlp_prefix = encoder.layers[0].mlp.num_prefix
    activations: dict[int, Tensor] = {}

    def keep(layer: int, module: nn.Module, inputs: tuple) -> None:
        activations[layer] = inputs[0][:, mlp_prefix:].abs().flatten(0, 1).float()

    outliers, cls, sums = [], [], torch.zeros(len(encoder.layers), 2, model.config.intermediate_size)
    with evaluating(model), ExitStack() as hooks:
        for index, layer in enumerate(encoder.layers):
            hooks.enter_context(layer.mlp.fc2.register_forward_pre_hook(partial(keep, index)))
        for batch in pixel_values.split(_BATCH_SIZE):
            outputs = encoder(to_model(batch, model), output_hidden_states=True, return_dict=True)
            found = torch.stack(
                [OutlierRule()(token_norms(states[:, prefix:])) for states in outputs.hidden_states[1:]]
            )
            late = _late_outliers(found).flatten()
            sums += torch.stack([torch.stack([late, ~late]).float() @ values for values in activations.values()]).cpu()
            outliers.append(found.cpu())
            cls.append(outputs.last_hidden_state[:, 0].float().cpu())
    every = torch.cat(outliers, dim=1)
    late = _late_outliers(every)
    scores = sums[:, 0] / late.sum().clamp_min(1) - sums[:, 1] / (~late).sum().clamp_min(1)
    return _Pass(every, torch.cat(cls), scores)


def _set_neurons(model: PreTrainedModel, neurons: list[list[int]]) -> None:
    model.config.register_neurons = sorted(neurons)
    for index, layer in enumerate(model.base_model.layers):
        layer.mlp.register_neurons = sorted(neuron for block, neuron in neurons if block == index)


def _search(model: PreTrainedModel, pixel_values: Tensor, original: _Pass, min_cosine: float) -> list[list[int]]:
    """The fewest neurons that leave the fewest outliers, while CLS stays close to the original."""
    neurons: list[list[int]] = []
    best, lowest, latest = neurons, original.fraction, original
    for count in tqdm(_ROUNDS, "Finding register neurons", leave=False, disable=None):
        scores = latest.scores[: latest.onset + 1].clone()
        for layer, neuron in neurons:
            scores[layer : layer + 1, neuron] = -torch.inf
        top = scores.flatten().topk(min(count, int(scores.isfinite().sum()))).indices.tolist()
        neurons = neurons + [list(divmod(index, scores.shape[1])) for index in top]
        _set_neurons(model, neurons)
        latest = _run(model, pixel_values)
        logger.debug(f"{len(neurons)} neurons: outliers {latest.fraction:.3%}, cosine {latest.cosine(original):.4f}")
        # CLS can drift while the outliers are half moved and recover once all are, so a low cosine ends nothing.
        if latest.cosine(original) >= min_cosine and latest.fraction < lowest:
            best, lowest = neurons, latest.fraction
        if latest.fraction <= _GONE:
            break
    return best


def calibrate(model: PreTrainedModel, images: ImageInput, min_cosine: float) -> tuple[PreTrainedModel, str]:
    """Return one of our models with a test-time register if it has outliers, and what happened, in words."""
    config = model.config
    if not hasattr(config, "register_neurons"):
        raise UserError("Test-time registers need a ViT with prefix tokens; Swin has none.")
    if config.register_neurons:
        raise UserError("This model has a test-time register already.")
    processor = with_fixed_size(model.image_processor, config.image_size)
    found = dataclasses.replace(find_images(images, MAX_IMAGES, trained=Intensity.of(processor)), limit=MAX_IMAGES)
    found = found.for_model(processor)
    batches = [batch.pixel_values for batch in found.batches(lambda: processor, _BATCH_SIZE)]
    if sum(map(len, batches)) < 2:
        raise UserError("Give at least two photos: half calibrate, and half check the result. About 50 do well.")
    pixel_values = torch.cat(batches)
    seen, unseen = pixel_values[::2], pixel_values[1::2]

    original = _run(model, seen)
    if original.fraction < FEW_OUTLIERS:
        return model, f"This model has no outliers to remove ({original.fraction:.2%} of patches). Nothing was changed."
    options = {"num_register_tokens": config.num_register_tokens + 1, "register_neurons": [[0, 0]]}
    changed = copy_with_options(model, options).to(model.device)
    neurons = _search(changed, seen, original, min_cosine)
    if not neurons:
        outcome = f"No neurons lower the outliers ({original.fraction:.2%}) within `min_cosine`. Nothing was changed."
        return model, outcome
    _set_neurons(changed, neurons)
    before, after = _run(model, unseen), _run(changed, unseen)
    layers = [layer + 1 for layer, _ in neurons]
    report = (
        f"Added a test-time register, fed by {len(neurons)} neurons of blocks {min(layers)}-{max(layers)}. On "
        f"{len(unseen)} photos that it was not calibrated on, outliers go from {before.fraction:.2%} to "
        f"{after.fraction:.2%} of patches, and CLS has cosine {after.cosine(before):.3f} with the original."
    )
    return changed, report
