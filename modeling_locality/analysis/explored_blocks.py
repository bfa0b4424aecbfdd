"""Chooses the blocks and the photos that fit in the report's explorer, and takes their snapshots."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..backbones.hooks import HookedModel
from ..backbones.loading import Pretrained
from ..backbones.tracing import NO_HINTS, LayoutHints
from ..core.errors import UserError
from .result import Analysis
from .snapshots import SnapshotHook

EXPLORER_BYTES = 10_050_000  # All the models of a report share this budget.
_MAX_BYTES = 300_000_000  # A browser cannot parse much more.

Depth = tuple[int, ...]  # one layer of each model, all at the same share of their model's depth


class Selection(NamedTuple):
    """What the explorer holds. It opens at the first depth."""

    depths: list[Depth]
    num_photos: int


def same_depth(results: Sequence[Analysis], result: Analysis, layer: int) -> Depth:
    """Return each model's layer at the depth of one `result`'s layer."""
    share = (layer + 1) / len(result.layouts)
    return tuple(max(round(share * len(other.layouts)) - 1, 0) for other in results)


def _named_layers(results: Sequence[Analysis]) -> Iterator[tuple[Analysis, int]]:
    """Yield the layers that the page points to, the most local ones first."""
    yield from ((result, result.lowest_head[0]) for result in results)
    yield from ((result, result.local_layer) for result in results)
    for result in results:
        if result.gaussians:
            yield result, int(np.argmax([np.abs(heads).sum() for heads in result.gaussians["gaussian_strength"]]))
        if result.summary["max_outlier_fraction"]:
            yield result, result.outlier_layer


def spread_layers(count: int) -> list[int]:
    """Return the layers in an order in which any first few span the model's depth."""
    order = list(dict.fromkeys([count - 1, 0]))
    while len(order) < count:
        gaps = np.abs(np.arange(count)[:, None] - order).min(1)
        order.append(int(np.flatnonzero(gaps == gaps.max())[-1]))
    return order


def select_blocks(results: Sequence[Analysis], asked: Sequence[int] = ()) -> Selection:
    """Keep the `asked` blocks of the first model. Fill the budget with those that the page names, and then others."""

    def size(depths: Sequence[Depth]) -> int:
        return sum(result.snapshot_bytes[depth[index]] for depth in depths for index, result in enumerate(results))

    deepest = max(results, key=lambda result: len(result.layouts))
    kept = list(dict.fromkeys(same_depth(results, results[0], block - 1) for block in asked))
    if size(kept) > _MAX_BYTES:
        raise UserError("`explorer_blocks` would make the page too large to open. Ask for fewer, or a smaller size.")
    named = list(dict.fromkeys(kept + [same_depth(results, *layer) for layer in _named_layers(results)]))
    others = [same_depth(results, deepest, layer) for layer in spread_layers(len(deepest.layouts))]
    wanted = list(dict.fromkeys(named + others))

    num_photos = len(deepest.samples)
    if num_photos * size(wanted) > EXPLORER_BYTES:
        num_photos = min(num_photos, 2 if 2 * size(named) <= EXPLORER_BYTES else 1)
    for depth in wanted:
        if depth not in kept and num_photos * size([*kept, depth]) <= EXPLORER_BYTES:
            kept.append(depth)
    return Selection(kept, num_photos)


def take_snapshots(
    result: Analysis, pretrained: Pretrained, selection: Selection, index: int = 0, hints: LayoutHints = NO_HINTS
) -> None:
    """Run the model on its sample photos again, and store the selected blocks of model number `index` in `result`."""
    if not selection.depths:
        return
    backbone = pretrained.backbone(result.samples[0].pixel_values.shape, hints)
    hook = SnapshotHook(backbone, [depth[index] for depth in selection.depths])
    model = HookedModel(backbone, [hook])
    for sample in result.samples[: selection.num_photos]:
        model(sample.pixel_values[None])
    result.snapshots = hook.snapshots()
