"""Packs the data for the report's interactive explorer, which `explorer.js` draws."""

import base64
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from PIL import Image

from ..analysis.hooks import Sample
from ..analysis.result import Analysis
from ..analysis.snapshots import CODES_PER_NAT, BlockSnapshot
from .page import data_url


def _packed(array: np.ndarray) -> dict[str, str]:
    little_endian = array.astype(array.dtype.newbyteorder("<"))
    return {"type": array.dtype.name, "data": base64.b64encode(little_endian.tobytes()).decode()}


def _photo(sample: Sample) -> dict[str, object]:
    picture = Image.fromarray(sample.photo)
    picture.thumbnail((448, 448))
    return {"name": sample.name, "source": data_url(picture), "share": sample.seen_share}


def _block(block: BlockSnapshot, size: Sequence[int]) -> dict[str, object]:
    layout = block.layout
    photos = []
    for arrays in block.photos:
        photos.append({name: _packed(array) for name, array in arrays.items()})
    return {
        "heads": block.heads,
        "grid": layout.grid,
        "prefix": layout.num_prefix,
        "covered": (np.multiply(layout.grid, layout.patch_size) / size).tolist(),
        "windowSize": layout.members.shape[1],
        "members": _packed(layout.members.int().numpy()),
        "photos": photos,
    }


def explorer_data(results: Sequence[Analysis]) -> dict[str, Any] | None:
    """Return the explorer's data. Each of its `depths` has one layer per model, and it opens at `firstDepth`."""
    if not all(result.snapshots for result in results):
        return None
    models = []
    for result in results:
        size = result.settings["image_size"]
        blocks = {block.layer: block for block in result.snapshots}
        model: dict[str, object] = {"name": result.name, "size": size, "hasGaussians": bool(result.gaussians)}
        model["photos"] = [_photo(sample) for sample in result.samples[: len(result.snapshots[0].photos)]]
        model["blocks"] = {layer: _block(block, size) for layer, block in blocks.items()}
        models.append(model)
    depths = list(zip(*([block.layer for block in result.snapshots] for result in results), strict=False))
    colormap = matplotlib.colormaps["inferno"](np.arange(256), bytes=True)[:, :3]
    return {
        "models": models,
        "depths": sorted(depths),
        "firstDepth": sorted(depths).index(depths[0]),
        "colormap": _packed(colormap),
        "codesPerNat": CODES_PER_NAT,
    }
