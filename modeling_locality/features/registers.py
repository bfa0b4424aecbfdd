"""Removing outlier tokens without training ("Vision Transformers Don't Need Trained Registers", arXiv 2506.08010).

A few MLP neurons create the outliers. Sending their peak activation to one extra token moves the outliers there.
Two things are ours. Neurons are added in rounds, each scored on the outliers that the earlier ones left. And several
tokens may take the peak: one alone cannot draw all the attention that a photo's many outliers did.
"""

import dataclasses
import logging
import math
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import five_crop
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
MIN_COSINE = 0.975  # of CLS, or else of the pooled vector, to the original, on the calibration images
MAX_SHARE_LEFT = 0.1  # of the outliers, for a success
_MIN_VIEWS = 12  # fewer calibration photos are topped up with crops
_REGISTER_COUNTS = (2, 3, 4, 6, 8)  # tried in turn, while each raises the cosine by `_WORTH_A_REGISTER`
_WORTH_A_REGISTER = 0.001
_GONE = 0.0002
_ROUNDS = (5, 5, 5, 5, 10, 10, 10, 15, 15, 20)  # neurons added in each
_BATCH_SIZE = 4


@dataclasses.dataclass
class _Pass:
    outliers: Tensor  # (layers, images, patches) booleans
    vectors: Tensor  # (images, width): CLS, or without one the pooled vector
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
        return float(F.cosine_similarity(self.vectors, other.vectors).mean())


class _Trial(NamedTuple):
    neurons: list[list[int]]
    registers: int
    fraction: float
    cosine: float


def _late_outliers(outliers: Tensor) -> Tensor:
    return torch.stack(late_layers(list(outliers))).any(0)


def _run(model: PreTrainedModel, pixel_values: Tensor) -> _Pass:
    encoder, prefix = model.base_model, model.config.num_prefix_tokens
    mlp_prefix = encoder.layers[0].mlp.num_prefix
    activations: dict[int, Tensor] = {}

    def keep(layer: int, module: nn.Module, inputs: tuple) -> None:
        activations[layer] = inputs[0][:, mlp_prefix:].abs().flatten(0, 1).float()

    outliers, vectors, sums = [], [], torch.zeros(len(encoder.layers), 2, model.config.intermediate_size)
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
            vector = outputs.last_hidden_state[:, 0] if model.config.use_cls_token else outputs.pooler_output
            vectors.append(vector.float().cpu())
    every = torch.cat(outliers, dim=1)
    late = _late_outliers(every)
    scores = sums[:, 0] / late.sum().clamp_min(1) - sums[:, 1] / (~late).sum().clamp_min(1)
    return _Pass(every, torch.cat(vectors), scores)


def _set_neurons(model: PreTrainedModel, neurons: list[list[int]]) -> None:
    model.config.register_neurons = sorted(neurons)
    for index, layer in enumerate(model.base_model.layers):
        layer.mlp.register_neurons = sorted(neuron for block, neuron in neurons if block == index)


def _search(model: PreTrainedModel, pixel_values: Tensor, original: _Pass) -> list[_Trial]:
    """Feed one register from more and more neurons, until the outliers are gone."""
    changed = _with_registers(model, [[0, 0]], 1)
    neurons: list[list[int]] = []
    trials, latest = [], original
    for count in tqdm(_ROUNDS, "Finding register neurons", leave=False, disable=None):
        scores = latest.scores[: latest.onset + 1].clone()
        for layer, neuron in neurons:
            scores[layer : layer + 1, neuron] = -torch.inf
        top = scores.flatten().topk(min(count, int(scores.isfinite().sum()))).indices.tolist()
        neurons = neurons + [list(divmod(index, scores.shape[1])) for index in top]
        _set_neurons(changed, neurons)
        latest = _run(changed, pixel_values)
        trials.append(_Trial(neurons, 1, latest.fraction, latest.cosine(original)))
        # CLS can drift while the outliers are half moved and recover once all are, so a low cosine ends nothing.
        if latest.fraction <= _GONE:
            break
    return trials


def _with_registers(model: PreTrainedModel, neurons: list[list[int]], count: int) -> PreTrainedModel:
    options = {
        "num_register_tokens": model.config.num_register_tokens + count,
        "num_test_time_registers": count,
        "register_neurons": sorted(neurons),
    }
    return copy_with_options(model, options).to(model.device)


def _more_registers(model: PreTrainedModel, pixel_values: Tensor, original: _Pass, trial: _Trial) -> list[_Trial]:
    trials = [trial]
    for count in _REGISTER_COUNTS:
        result = _run(_with_registers(model, trial.neurons, count), pixel_values)
        if result.cosine(original) < trials[-1].cosine + _WORTH_A_REGISTER:
            break
        trials.append(_Trial(trial.neurons, count, result.fraction, result.cosine(original)))
    return trials[1:]


def _with_crops(pixel_values: Tensor) -> Tensor:
    if len(pixel_values) >= _MIN_VIEWS:
        return pixel_values
    size = pixel_values.shape[2:]
    crops = torch.cat(five_crop(pixel_values, [max(1, 3 * side // 4) for side in size]))
    crops = F.interpolate(crops[: _MIN_VIEWS - len(pixel_values)], size, mode="bilinear")
    return torch.cat([pixel_values, crops.flip(3)])


def _advice(trials: list[_Trial], chosen: _Trial | None) -> str:
    cleaner = [trial for trial in trials if chosen is None or trial.fraction < chosen.fraction / 2]
    cosines = [trial.cosine for trial in cleaner if trial.fraction < FEW_OUTLIERS]
    if cosines:
        return f"`--min_cosine {math.floor(100 * max(cosines)) / 100}` would remove them, and move the outputs further."
    return "Try more photos, like those that it will see, or a model that was trained with registers."


def _calibration_pixels(model: PreTrainedModel, images: ImageInput) -> Tensor:
    processor = with_fixed_size(model.image_processor, model.config.image_size)
    found = dataclasses.replace(find_images(images, MAX_IMAGES, "train", Intensity.of(processor)), limit=MAX_IMAGES)
    batches = [batch.pixel_values for batch in found.for_model(processor).batches(lambda: processor, _BATCH_SIZE)]
    if sum(map(len, batches)) < 2:
        raise UserError("Give at least two photos: half calibrate, and half check the result. 16 or more do well.")
    return torch.cat(batches)


def calibrate(model: PreTrainedModel, images: ImageInput, min_cosine: float) -> tuple[PreTrainedModel, str]:
    """Return one of our models with test-time registers if it has outliers, and what happened, in words."""
    if not hasattr(model.config, "register_neurons"):
        raise UserError("Test-time registers need a ViT with prefix tokens; Swin has none.")
    if model.config.register_neurons:
        raise UserError("This model has a test-time register already.")
    pixel_values = _calibration_pixels(model, images)
    seen, unseen = _with_crops(pixel_values[::2]), pixel_values[1::2]
    original = _run(model, seen)
    if original.fraction < FEW_OUTLIERS:
        return model, f"This model has no outliers to remove ({original.fraction:.2%} of patches). Nothing was changed."

    trials = _search(model, seen, original)
    trials += _more_registers(model, seen, original, min(trials, key=lambda trial: trial.fraction))
    for neurons, registers, fraction, cosine in trials:
        logger.debug(f"{len(neurons)} neurons, {registers} registers: outliers {fraction:.3%}, cosine {cosine:.4f}")
    allowed = [trial for trial in trials if trial.cosine >= min_cosine and trial.fraction < original.fraction]
    if not allowed:
        fault = f"no neurons lower the outliers ({original.fraction:.2%}) within `min_cosine`"
        return model, f"This fell short: {fault}. Nothing was changed. {_advice(trials, None)}"
    few_enough = max(original.fraction * MAX_SHARE_LEFT / 2, min(trial.fraction for trial in allowed))
    cleanest = [trial for trial in allowed if trial.fraction <= few_enough]
    chosen = max(cleanest, key=lambda trial: trial.cosine)

    changed = _with_registers(model, chosen.neurons, chosen.registers)
    before, after = _run(model, unseen), _run(changed, unseen)
    blocks = [layer + 1 for layer, _ in chosen.neurons]
    added = "a test-time register" if chosen.registers == 1 else f"{chosen.registers} test-time registers"
    vector = "CLS" if model.config.use_cls_token else "the pooled vector"
    report = (
        f"Added {added}, fed by {len(blocks)} neurons of blocks {min(blocks)}-{max(blocks)}. On "
        f"{len(unseen)} photos that it was not calibrated on, outliers go from {before.fraction:.2%} to "
        f"{after.fraction:.2%} of patches, and {vector} has cosine {after.cosine(before):.3f} with the original."
    )
    if after.fraction > MAX_SHARE_LEFT * before.fraction:
        report += f" This fell short: over a tenth of the outliers remain. {_advice(trials, chosen)}"
    return changed, report
