"""Test-time registers, which remove outlier tokens without training (arXiv 2506.08010).

A few MLP neurons create the outliers. Sending their peak activation to an extra token moves the outliers there. We
add two things to the paper. Neurons are chosen in rounds, each on the outliers that the earlier rounds left. And
several registers may share the peak, because one cannot draw all the attention that a photo's many outliers drew.
"""

import dataclasses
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

from ...backbones.conversion import copy_with_options
from ...core.devices import evaluating, to_model
from ...core.errors import UserError
from ...data.inputs import ImageInput, find_images
from ...metrics.locality_accumulator import late_layers
from ...metrics.tokens import FEW_OUTLIERS, OutlierRule, token_norms
from ...transforms.photos import Intensity
from ...transforms.processors import with_fixed_size

MAX_IMAGES = 64  # Half of them calibrate the registers, and half check the result.
MIN_COSINE = 0.975  # CLS, or else the pooled vector, must keep this cosine with the original on the calibration images.
MAX_SHARE_LEFT = 0.1  # The calibration succeeds if at most this share of the outliers remains.
_MIN_VIEWS = 12  # Fewer calibration photos than this are topped up with crops.
_NEURONS_PER_ROUND = (5, 5, 5, 5, 10, 10, 10, 15, 15, 20)
_NEGLIGIBLE_OUTLIERS = 0.0002  # The search for neurons stops at this share of outlier patches.
_BATCH_SIZE = 4


class _Measurement(NamedTuple):
    outliers: Tensor  # (layers, images, patches) booleans
    vectors: Tensor  # (images, width): CLS, or else the pooled vector
    neuron_scores: Tensor  # (layers, neurons): the mean |activation| at outliers, minus that at the other patches

    @property
    def fraction(self) -> float:
        """The share of patches that are outliers, in the worst block of the second half."""
        return max(late_layers(self.outliers.float().mean((1, 2)).tolist()))

    @property
    def onset(self) -> int:
        """The first block that already holds half of the later blocks' outliers."""
        counts = (self.outliers & _late_outliers(self.outliers)).sum((1, 2)).tolist()
        layer = max(late_layers(list(range(len(counts)))), key=counts.__getitem__)
        peak = counts[layer]
        while layer and 2 * counts[layer - 1] >= peak:
            layer -= 1
        return layer

    def cosine(self, other: "_Measurement") -> float:
        return float(F.cosine_similarity(self.vectors, other.vectors).mean())


class _Trial(NamedTuple):
    neurons: list[list[int]]  # [layer, neuron] pairs
    registers: int
    fraction: float
    cosine: float


def _late_outliers(outliers: Tensor) -> Tensor:
    return torch.stack(late_layers(list(outliers))).any(0)


def _measure(model: PreTrainedModel, pixel_values: Tensor) -> _Measurement:
    encoder = model.base_model
    activations: dict[int, Tensor] = {}

    def keep_activations(index: int, module: nn.Module, inputs: tuple) -> None:
        activations[index] = inputs[0][:, encoder.layers[index].mlp.num_prefix :].abs().flatten(0, 1).float()

    found = []
    vectors = []
    sums = torch.zeros(len(encoder.layers), 2, model.config.intermediate_size)  # at outliers, and at other patches
    with evaluating(model), ExitStack() as hooks:
        for index, layer in enumerate(encoder.layers):
            hooks.enter_context(layer.mlp.fc2.register_forward_pre_hook(partial(keep_activations, index)))
        for batch in pixel_values.split(_BATCH_SIZE):
            outputs = encoder(to_model(batch, model), output_hidden_states=True, return_dict=True)
            norms = [token_norms(states[:, model.config.num_prefix_tokens :]) for states in outputs.hidden_states[1:]]
            found.append(torch.stack([OutlierRule()(layer_norms) for layer_norms in norms]))
            late = _late_outliers(found[-1]).flatten()
            groups = torch.stack([late, ~late]).float()
            sums += torch.stack([groups @ values for values in activations.values()]).cpu()
            vector = outputs.last_hidden_state[:, 0] if model.config.use_cls_token else outputs.pooler_output
            vectors.append(vector.clone())
    outliers = torch.cat(found, dim=1).cpu()
    late = _late_outliers(outliers)
    scores = sums[:, 0] / late.sum().clamp_min(1) - sums[:, 1] / (~late).sum().clamp_min(1)
    return _Measurement(outliers, torch.cat(vectors).float().cpu(), scores)


def _with_registers(model: PreTrainedModel, neurons: list[list[int]], count: int) -> PreTrainedModel:
    total = model.config.num_register_tokens + count
    options = {"num_register_tokens": total, "num_test_time_registers": count, "register_neurons": sorted(neurons)}
    return copy_with_options(model, options).to(model.device)


def _search(model: PreTrainedModel, pixel_values: Tensor, original: _Measurement) -> list[_Trial]:
    """Feed one register from ever more neurons until the outliers are gone. Then try more registers."""
    changed = _with_registers(model, [[0, 0]], 1)  # Each round sets this copy's neurons, which spares a new copy.
    neurons: list[list[int]] = []
    trials = []
    latest = original
    for count in tqdm(_NEURONS_PER_ROUND, "Finding register neurons", leave=False, disable=None):
        scores = latest.neuron_scores[: latest.onset + 1].clone()
        for block, neuron in neurons:
            scores[block : block + 1, neuron] = -torch.inf
        top = scores.flatten().topk(min(count, int(scores.isfinite().sum()))).indices.tolist()
        neurons = neurons + [list(divmod(index, scores.shape[1])) for index in top]
        for index, layer in enumerate(changed.base_model.layers):
            layer.mlp.register_neurons = sorted(neuron for block, neuron in neurons if block == index)
        latest = _measure(changed, pixel_values)
        trials.append(_Trial(neurons, 1, latest.fraction, latest.cosine(original)))
        # A low cosine does not end the search: CLS can drift while half the outliers have moved, and then recover.
        if latest.fraction <= _NEGLIGIBLE_OUTLIERS:
            break

    best = min(trials, key=lambda trial: trial.fraction)
    for count in (2, 3, 4, 6, 8):
        latest = _measure(_with_registers(model, best.neurons, count), pixel_values)
        if latest.cosine(original) < best.cosine + 0.001:  # A smaller gain is not worth more tokens.
            break
        best = _Trial(best.neurons, count, latest.fraction, latest.cosine(original))
        trials.append(best)
    return trials


def _with_crops(pixel_values: Tensor) -> Tensor:
    if len(pixel_values) >= _MIN_VIEWS:
        return pixel_values
    size = pixel_values.shape[2:]
    crops = torch.cat(five_crop(pixel_values, [max(1, 3 * side // 4) for side in size]))
    crops = F.interpolate(crops[: _MIN_VIEWS - len(pixel_values)], size, mode="bilinear")
    return torch.cat([pixel_values, crops.flip(3)])


def _advice(trials: list[_Trial], max_fraction: float = FEW_OUTLIERS) -> str:
    """Suggest the `--min_cosine` that would allow a trial with fewer outliers than `max_fraction`, if there is one."""
    cosines = [trial.cosine for trial in trials if trial.fraction < min(max_fraction, FEW_OUTLIERS)]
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
    """Add test-time registers to one of our models if it has outliers. Return the model and a report in words."""
    if not hasattr(model.config, "register_neurons"):
        raise UserError("Test-time registers need a ViT with prefix tokens; Swin has none.")
    if model.config.register_neurons:
        raise UserError("This model has a test-time register already.")
    pixel_values = _calibration_pixels(model, images)
    calibration = _with_crops(pixel_values[::2])
    held_out = pixel_values[1::2]
    original = _measure(model, calibration)
    if original.fraction < FEW_OUTLIERS:
        return model, f"This model has no outliers to remove ({original.fraction:.2%} of patches). Nothing was changed."

    trials = _search(model, calibration, original)
    allowed = [trial for trial in trials if trial.cosine >= min_cosine and trial.fraction < original.fraction]
    if not allowed:
        fault = f"no neurons lower the outliers ({original.fraction:.2%}) within `min_cosine`"
        return model, f"This fell short: {fault}. Nothing was changed. {_advice(trials)}"
    # Among the trials that leave few enough outliers, take the one that moves the outputs least.
    few_enough = max(original.fraction * MAX_SHARE_LEFT / 2, min(trial.fraction for trial in allowed))
    cleanest = [trial for trial in allowed if trial.fraction <= few_enough]
    chosen = max(cleanest, key=lambda trial: trial.cosine)

    changed = _with_registers(model, chosen.neurons, chosen.registers)
    before = _measure(model, held_out)
    after = _measure(changed, held_out)
    blocks = [layer + 1 for layer, _ in chosen.neurons]
    added = "a test-time register" if chosen.registers == 1 else f"{chosen.registers} test-time registers"
    vector = "CLS" if model.config.use_cls_token else "the pooled vector"
    report = (
        f"Added {added}, fed by {len(blocks)} neurons of blocks {min(blocks)}-{max(blocks)}. On "
        f"{len(held_out)} photos that it was not calibrated on, outliers go from {before.fraction:.2%} to "
        f"{after.fraction:.2%} of patches, and {vector} has cosine {after.cosine(before):.3f} with the original."
    )
    if after.fraction > MAX_SHARE_LEFT * before.fraction:
        report += f" This fell short: over a tenth of the outliers remain. {_advice(trials, chosen.fraction / 2)}"
    return changed, report
