"""Finding one object per image from attention keys (LOST, arXiv 2109.14279), scored by CorLoc."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from ..backbones.hooks import AttentionCall, Hook, HookedModel
from ..backbones.loading import ModelSource, open_backbone
from ..core.devices import precision
from ..core.errors import UserError, blaming_input, some
from ..core.progress import progress
from ..core.storage import read_json
from ..data.decoding.photos import Intensity
from ..data.loading import load_photos
from ..data.options import DataOptions, MaskOptions, require_no_mask_options
from ..data.sources.archives import unpack
from ..data.sources.listing import Listing
from ..data.splitting import subset_indices
from ..features.whole_photos import WholePhotos
from ..metrics.intervals import hit_counts
from .options import EvaluationOptions
from .scored import Scored

CANDIDATES = 100
OFFSETS = [round(-0.1 * step, 1) + 0.0 for step in range(11)]
TUNING_SHARE = 0.2


def discover(similarity: Tensor, grid: tuple[int, int]) -> tuple[int, int, int, int]:
    """The (left, top, right, bottom) box in patches, from M = F F^T + c."""
    is_alike = (similarity > 0).fill_diagonal_(False)
    lowest = is_alike.sum(1).argsort(stable=True)[:CANDIDATES]
    seed = int(lowest[0])
    alike = lowest[similarity[seed, lowest] > 0]
    mask = (similarity[alike].sum(0) > 0).view(grid).cpu().numpy()
    mask.flat[seed] = True
    parts, _ = ndimage.label(mask)  # 4-connected
    rows, columns = np.nonzero(parts == parts.flat[seed])
    return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


class _Keys(Hook):
    def __init__(self, layers: list[int]) -> None:
        self.keys: dict[int, Any] = dict.fromkeys(layers)

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        if layer in self.keys:
            self.keys[layer] = F.normalize(call.key[0, :, call.layout.num_prefix :].transpose(0, 1).flatten(1).float())
            self.grid = call.layout.grid


def _find_annotations(data: str) -> Path:
    root = Path(data).expanduser()
    root = unpack(root) if root.suffix.lower() == ".zip" else root
    found = [root.joinpath(*parts) for parts in Listing.of(root).with_suffix([".json"])] or sorted(
        root.parent.glob("*.json")
    )
    if len(found) != 1:
        raise UserError(f"Name the COCO-format file of boxes with `--annotations`. Found: {some(found) or 'none'}.")
    return found[0]


def read_boxes(path: Path) -> dict[str, Tensor]:
    """Each image's non-crowd boxes as (left, top, right, bottom), by its file's name."""
    content = read_json(path)
    boxes = defaultdict(list)
    with blaming_input(f"{path} is not in COCO's format", KeyError, TypeError, ValueError, RuntimeError):
        names = {image["id"]: Path(image["file_name"].replace("\\", "/")).name for image in content["images"]}
        if len(set(names.values())) < len(names):
            raise UserError(f"{path} lists two images with the same file name. Give them distinct names.")
        for annotation in content["annotations"]:
            if not annotation.get("iscrowd"):
                boxes[names[annotation["image_id"]]].append(annotation["bbox"])
        return {name: box_convert(torch.tensor(found).float(), "xywh", "xyxy") for name, found in boxes.items()}


def score_lost(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    """Unless both are given, the layer and the offset are chosen on a fifth of the images, which is not scored."""
    require_no_mask_options(masks, "the lost protocol")
    pretrained, backbone = open_backbone(source, device=options.device)
    depth = len(backbone.blocks)
    if backbone.is_windowed:
        raise UserError("LOST compares the keys of all patches, which Swin's windows do not give.")
    if options.layer is not None and not -depth <= options.layer < depth:
        raise UserError(f"`layer` must be between 0 and {depth - 1}; got {options.layer}.")
    loaded = load_photos(data, trained=Intensity.of(pretrained.stored_processor))
    boxes = read_boxes(Path(options.annotations).expanduser() if options.annotations else _find_annotations(data.data))
    layers = list(range(depth))[::-1][:4] if options.layer is None else [options.layer % depth]
    settings = list(itertools.product(layers, OFFSETS if options.offset is None else [options.offset]))
    photos, watcher = WholePhotos(pretrained, backbone, options.input_size), _Keys(layers)
    observer = HookedModel(backbone, [watcher])

    hits = []
    for row in progress(loaded.rows["eval"], "Finding objects"):
        truth = boxes.get(row["name"].rpartition("/")[2])
        if truth is None:
            continue
        with precision(backbone.encoder, options.bf16):
            observer(photos(row["image"]))
        cosines = {layer: keys @ keys.T for layer, keys in watcher.keys.items()}
        found = torch.tensor([discover(cosines[layer] + offset, watcher.grid) for layer, offset in settings])
        patch = torch.tensor([row["image"].shape[2] / watcher.grid[1], row["image"].shape[1] / watcher.grid[0]])
        hits.append((box_iou(found * patch.repeat(2), truth).amax(1) >= 0.5).numpy())
    needs_tuning = len(settings) > 1
    if len(hits) < (2 if needs_tuning else 1):
        raise UserError(f"{len(hits)} of the photos have boxes in the annotations, too few to score.")
    is_tuning = np.zeros(len(hits), dtype=bool)
    if needs_tuning:
        is_tuning[subset_indices(len(hits), max(1, round(TUNING_SHARE * len(hits))))] = True
    best = int(np.stack(hits)[is_tuning].sum(0).argmax())
    scored = np.stack(hits)[~is_tuning, best]
    record = {
        "corloc": float(scored.mean()),
        "samples": int((~is_tuning).sum()),
        "tuning_samples": int(is_tuning.sum()),
        "layer": settings[best][0],
        "offset": settings[best][1],
        "protocol": "lost",
    }
    return Scored.with_interval(record, "corloc", hit_counts(scored.tolist()))
