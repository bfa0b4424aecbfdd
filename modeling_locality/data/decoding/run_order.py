"""Tells whether a run-length mask counts its pixels down the columns or along the rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

ORDERS = ("columns", "rows")
_MARGIN = 1.25  # one order must fit this many times better than the other
_FEWEST_PIXELS = 8  # a smaller mask has no shape
_COARSE_SIDE = 96  # edges are compared at this size, since outlines follow their objects only roughly


def folded_runs(flat: np.ndarray, size: tuple[int, int], order: str) -> np.ndarray:
    """Return a flat mask as (height, width), for a photo whose `size` is (width, height)."""
    return flat.reshape(size).T if order == "columns" else flat.reshape(size[::-1])


def likelier_order(flat: np.ndarray, photo: Tensor) -> str | None:
    """Return `columns` or `rows`; `either` for a mask that is symmetric or tiny; or None if neither fits better.

    The wrong order shreds a mask into stripes. In a square photo it only mirrors the mask, away from the photo's edges.
    """
    height, width = photo.shape[1:]
    masks = [torch.tensor(folded_runs(flat, (width, height), order))[None].float() for order in ORDERS]
    if torch.equal(*masks) or flat.sum() < _FEWEST_PIXELS:
        return "either"
    if height != width:
        columns, rows = (1 / _edges(mask).sum() for mask in masks)
    else:
        side = min(height, _COARSE_SIDE)
        photo_edges = _edges(F.adaptive_avg_pool2d(photo.float(), side))
        columns, rows = ((_edges(F.adaptive_avg_pool2d(mask, side)) * photo_edges).sum() for mask in masks)
    if max(columns, rows) <= _MARGIN * min(columns, rows):
        return None
    return "columns" if columns > rows else "rows"


def _edges(picture: Tensor) -> Tensor:
    """Return the differences between neighbours in a (channels, height, width) picture, across and then down."""
    return torch.cat([picture.diff(dim=axis).abs().sum(0).flatten() for axis in (2, 1)])
