"""The data of the report's explorer. `explorer.js` draws it."""

import base64
from collections.abc import Sequence

import matplotlib
import numpy as np
from PIL import Image

from ..analysis.figures import Analysis
from ..analysis.recorders import Sample
from ..analysis.snapshots import CODES_PER_NAT, BlockSnapshot
from ..core.storage import Json
from .page import data_url


def _text(array: np.ndarray) -> Json:
    little_endian = array.astype(array.dtype.newbyteorder("<"))
    return {"type": array.dtype.name, "data": base64.b64encode(little_endian.tobytes()).decode()}


def _photo(sample: Sample) -> Json:
    picture = Image.fromarray(sample.photo)
    picture.thumbnail((448, 448))
    return {"name": sample.name, "source": data_url(picture), "share": sample.seen_share}


def _block(block: BlockSnapshot, size: Sequence[int], num_photos: int) -> Json:
    layout = block.layout
    return {
        "layer": block.layer,
        "heads": block.heads,
        "grid": layout.grid,
        "prefix": layout.num_prefix,
        "covered": (np.multiply(layout.grid, layout.patch_size) / size).tolist(),
        "windowSize": layout.members.shape[1],
        "members": _text(layout.members.int().numpy()),
        "photos": [{name: _text(array) for name, array in arrays.items()} for arrays in block.photos[:num_photos]],
    }


def explorer_data(results: Sequence[Analysis]) -> Json | None:
    """Every model shows the same photos, and equally many blocks where it has them, so equal depths show the same."""
    results = [result for result in results if result.snapshots]
    if not results:
        return None
    num_photos = min(len(result.snapshots[0].photos) for result in results)
    cut_short = [len(result.snapshots) for result in results if len(result.snapshots) < len(result.layouts)]
    models = []
    for result in results:
        size = result.settings["image_size"]
        blocks = sorted(result.snapshots[: min(cut_short, default=None)], key=lambda block: block.layer)
        models.append(
            {
                "name": result.name,
                "depth": len(result.layouts),
                "size": size,
                "photos": [_photo(sample) for sample in result.samples[:num_photos]],
                "blocks": [_block(block, size, num_photos) for block in blocks],
            }
        )
    colormap = matplotlib.colormaps["inferno"](np.arange(256), bytes=True)[:, :3]
    return {"models": models, "colormap": _text(colormap), "codesPerNat": CODES_PER_NAT}
