"""Shows where in a photo a classifier finds a class."""

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ...analysis.protocols.classification import is_regressor
from ...core.devices import evaluating, to_model
from ...models import resize

_CELLS_PER_PATCH = 2  # along each side
_WINDOW = 5  # in cells
_EPSILON = 2e-3  # in the variance of `pixel_values`; a fainter edge is smoothed over


def gradient_heatmap(model: PreTrainedModel, pixel_values: Tensor, class_id: int) -> Tensor:
    """Return a (rows, columns) map of one (channels, height, width) image. Its peak is the class's probability.

    This is LayerCAM (Jiang et al., 2021), summed over the later half of the blocks: each patch gets the positive parts
    of its channels times their gradients. It needs no attention matrices, so it suits every pooling, and Swin too.
    """
    config = model.config
    stages = range(config.num_hidden_layers // 2, config.num_hidden_layers)  # the inputs of those blocks
    with torch.inference_mode(False), evaluating(model), torch.enable_grad():
        pixels = to_model(pixel_values[None], model).clone().requires_grad_()
        outputs = model(pixels, output_hidden_states=list(stages), return_dict=True)
        logits = outputs.logits[0].float()
        if config.problem_type == "multi_label_classification":
            target, peak = logits[class_id], logits[class_id].sigmoid()
        elif is_regressor(config):
            target, peak = logits[class_id], torch.ones(())
        else:
            target, peak = logits[class_id] - logits.mean(), logits.softmax(0)[class_id]
        states = list(outputs.hidden_states)
        gradients = torch.autograd.grad(target, [states[stage] for stage in stages])
    for stage, gradient in zip(stages, gradients, strict=True):
        states[stage] = (states[stage].detach().float() * gradient).relu().sum(2, keepdim=True)
    maps = model.base_model.feature_maps(BaseModelOutput(hidden_states=tuple(states)), pixels.shape, stages, False)
    heatmap = torch.cat([resize(each, maps[-1].shape[2:]) for each in maps]).sum((0, 1)).cpu()
    heatmap -= heatmap.min()
    return heatmap * peak.item() / heatmap.max().clamp_min(1e-30)


def sharpen(heatmap: Tensor, pixel_values: Tensor) -> Tensor:
    """Return a (rows, columns) map at the size of the (channels, height, width) photo, following the photo's edges.

    This is the guided filter (He, Sun and Tang, 2010). In each window of a few patches, the map is fitted as a linear
    function of the colour. The fits are made on a coarse grid, and only applied to every pixel. The filter dims a
    small spot and leaves a halo round it, so the result is squared, and scaled back to the map's own peak.
    """
    photo = pixel_values[None].float()
    size = photo.shape[2:]
    cells = (_CELLS_PER_PATCH * heatmap.shape[0], _CELLS_PER_PATCH * heatmap.shape[1])
    smooth = resize(heatmap[None, None].float(), size)

    def window_mean(maps: Tensor) -> Tensor:
        coarse = F.adaptive_avg_pool2d(maps, cells)
        return F.avg_pool2d(coarse, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)

    # The map is joined to the colours, so that one covariance matrix holds all that the regression needs.
    joined = torch.cat([photo, smooth], dim=1)
    mean = window_mean(joined)[0]
    covariance = window_mean(joined * photo.transpose(0, 1)) - mean * mean[:-1, None]
    covariance = covariance.permute(2, 3, 0, 1)  # (rows, columns, channels, channels + 1)
    ridge = _EPSILON * torch.eye(len(pixel_values))
    slopes = torch.linalg.solve(covariance[..., :-1] + ridge, covariance[..., -1]).permute(2, 0, 1)
    offset = mean[-1:] - (slopes * mean[:-1]).sum(0)
    fits = resize(window_mean(torch.cat([slopes, offset])[None]), size)[0]
    sharp = ((fits[:-1] * photo[0]).sum(0) + fits[-1]).clamp_min(0)
    return (sharp / sharp.max().clamp_min(1e-30)).square() * heatmap.max()
