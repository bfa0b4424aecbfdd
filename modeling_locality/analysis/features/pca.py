"""Turns patch features into colours, with one PCA basis for all images."""

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_FITTED_PATCHES = 20_000
_CLIPPED = 0.01  # This share of the patches is clipped at each end of a colour channel.


class PatchSample:
    """A uniform random sample of the patches that are not outliers. Its memory does not grow with the images."""

    def __init__(self) -> None:
        # A part holds features, whether each patch lies on the border, and a random rank. The lowest ranks are kept.
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._generator = torch.Generator().manual_seed(0)

    def add(self, patches: Tensor, outliers: Tensor) -> None:
        """Add (images, rows, columns, width) features."""
        on_border = torch.ones_like(outliers)
        on_border[:, 1:-1, 1:-1] = False
        kept = outliers if outliers.all() else ~outliers
        self._parts.append((patches[kept], on_border[kept], torch.rand(int(kept.sum()), generator=self._generator)))
        if sum(len(part[0]) for part in self._parts) > 2 * MAX_FITTED_PATCHES:
            self.shrink()

    def shrink(self) -> tuple[Tensor, Tensor]:
        """Cut the sample to its maximum size. Return its features, and whether each patch lay on the border."""
        features, on_border, ranks = map(torch.cat, zip(*self._parts, strict=True))
        chosen = ranks.argsort()[:MAX_FITTED_PATCHES]
        self._parts = [(features[chosen], on_border[chosen], ranks[chosen])]
        return self._parts[0][:2]


def leading_directions(points: Tensor, count: int) -> Tensor:
    """Return the (width, count) leading singular vectors of (points, width), with signs that are the same each run."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        directions = torch.svd_lowrank(points, min(count + 8, *points.shape), niter=4)[2][:, :count]
    directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    return F.pad(directions, (0, count - directions.shape[1]))


def _two_means_threshold(values: Tensor) -> Tensor:
    """Return the threshold that splits the values into two groups by k-means."""
    threshold = values.mean()
    for _ in range(20):
        if values.max() > threshold:
            threshold = (values[values > threshold].mean() + values[values <= threshold].mean()) / 2
    return threshold


class Palette:
    """Maps the three leading principal components to red, green and blue.

    With `mask_background`, the first component splits the patches into two groups. The group that lies more on the
    images' borders counts as background, and the colours are fitted without it.
    """

    def __init__(self, sample: PatchSample, mask_background: bool = False) -> None:
        features, on_border = sample.shrink()
        self._foreground: tuple[Tensor, Tensor] | None = None  # a direction and a threshold along it
        if mask_background:
            direction = leading_directions(features - features.mean(0), 1)[:, 0]
            threshold = _two_means_threshold(features @ direction)
            is_above = features @ direction > threshold
            if is_above.any() and not is_above.all():
                sign = -1 if on_border[is_above].float().mean() > on_border[~is_above].float().mean() else 1
                self._foreground = (sign * direction, sign * threshold)
                features = features[self.foreground(features)]
        self._basis = leading_directions(features - features.mean(0), 3)
        self._low, self._high = (features @ self._basis).quantile(torch.tensor([_CLIPPED, 1 - _CLIPPED]), dim=0)

    def foreground(self, patches: Tensor) -> Tensor:
        if self._foreground is None:
            return torch.ones(patches.shape[:-1], dtype=torch.bool)
        return patches @ self._foreground[0] > self._foreground[1]

    def colors(self, patches: Tensor) -> Tensor:
        """Return (..., 3) colours from 0 to 1 for (..., width) features. The background is black."""
        shares = (patches @ self._basis - self._low) / (self._high - self._low).clamp_min(1e-12)
        return shares.clamp(0, 1) * self.foreground(patches)[..., None]
