"""The LOST protocol (arXiv 2109.14279), which finds one object per image from attention keys and scores CorLoc."""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from ...backbones.hooks import AttentionCall, Hook, HookedModel
from ...backbones.loading import ModelSource, open_backbone
from ...core.devices import precision
from ...core.errors import UserError, blaming_input, some
from ...core.progress import progress
from ...core.storage import read_json
from ...data.loading import load_photos
from ...data.options import DataOptions, MaskOptions, require_no_mask_options
from ...data.sources.listing import Listing, unpack
from ...data.splitting import subset_indices
from ...metrics.intervals import hit_counts
from ...transforms.photos import Intensity
from ..features.frames import WholePhotos
from .options import EvaluationOptions
from .scored import Scored

CANDIDATES = 100
OFFSETS = [-step / 10 for step in range(11)]
TUNING_SHARE = 0.2


def discover(similarity: Tensor, grid: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return the object's (left, top, right, bottom) box in patches, given the similarities between all patches.

    The seed is the patch that resembles the fewest others. The box bounds the connected patches that resemble it.
    """
    is_alike = (similarity > 0).fill_diagonal_(False)
    lowest = is_alike.sum(1).argsort(stable=True)[:CANDIDATES]
    seed = int(lowest[0])
    alike = lowest[similarity[seed, lowest] > 0]
    mask = (similarity[alike].sum(0) > 0).view(grid).cpu().numpy()
    mask.flat[seed] = True
    parts, _ = ndimage.label(mask)
    rows, columns = np.nonzero(parts == parts.flat[seed])
    return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


class _KeyHook(Hook):
    """Keeps the cosines between one image's patch keys in some layers, with the heads concatenated."""

    def __init__(self, layers: list[int]) -> None:
        self.cosines = dict.fromkeys(layers, torch.empty(0))

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        if layer in self.cosines:
            keys = F.normalize(call.key[0, :, call.layout.num_prefix :].transpose(0, 1).flatten(1).float())
            with torch.autocast(keys.device.type, enabled=False):
                self.cosines[layer] = keys @ keys.T


def _find_annotations(data: str) -> Path:
    root = Path(data).expanduser()
    if root.suffix.lower() == ".zip":
        root = unpack(root)
    inside = [root.joinpath(*parts) for parts in Listing.of(root).with_suffix(".json")]
    found = inside or sorted(root.parent.glob("*.json"))
    if len(found) != 1:
        raise UserError(f"Name the COCO-format file of boxes with `--annotations`. Found: {some(found) or 'none'}.")
    return found[0]


def read_boxes(path: Path) -> dict[str, Tensor]:
    """Return each image's (left, top, right, bottom) boxes by file name. Crowd annotations are left out."""
    content = read_json(path)
    boxes = defaultdict(list)
    errors = (AttributeError, KeyError, TypeError, ValueError, RuntimeError)
    with blaming_input(f"{path} is not in COCO's format", *errors):
        names = {image["id"]: Path(image["file_name"].replace("\\", "/")).name for image in content["images"]}
        if len(set(names.values())) < len(names):
            raise UserError(f"{path} lists two images with the same file name. Give them distinct names.")
        for annotation in content["annotations"]:
            if not annotation.get("iscrowd"):
                boxes[names[annotation["image_id"]]].append(annotation["bbox"])
        return {name: box_convert(torch.tensor(found).float(), "xywh", "xyxy") for name, found in boxes.items()}


def score_lost(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    """Score CorLoc. Unless both are given, the layer and the offset are tuned on an unscored fifth of the images."""
    require_no_mask_options(masks, "the lost protocol")
    pretrained, backbone = open_backbone(source, device=options.device)
    depth = len(backbone.blocks)
    if backbone.is_windowed:
        raise UserError("LOST compares the keys of all patches, which Swin's windows do not give.")
    if options.layer is not None and not -depth <= options.layer < depth:
        raise UserError(f"`layer` must be between 0 and {depth - 1}; got {options.layer}.")
    loaded = load_photos(data, trained=Intensity.of(pretrained.stored_processor))
    boxes = read_boxes(Path(options.annotations).expanduser() if options.annotations else _find_annotations(data.data))
    layers = list(reversed(range(depth)))[:4] if options.layer is None else [options.layer % depth]
    settings = list(itertools.product(layers, OFFSETS if options.offset is None else [options.offset]))
    photos = WholePhotos(pretrained, backbone, options.input_size)
    hook = _KeyHook(layers)
    model = HookedModel(backbone, [hook])

    hits = []  # For each image, whether each setting's box overlaps a true box with an IoU of at least 0.5.
    for row in progress(loaded.rows["eval"], "Finding objects"):
        truth = boxes.get(row["name"].rpartition("/")[2])
        if truth is None:
            continue
        with precision(backbone.encoder, options.bf16):
            model(photos(row["image"]))
        grid = model.layouts[0].grid
        found = torch.tensor([discover(hook.cosines[layer] + offset, grid) for layer, offset in settings])
        patch = torch.tensor([row["image"].shape[2] / grid[1], row["image"].shape[1] / grid[0]])
        hits.append((box_iou(found * patch.repeat(2), truth).amax(1) >= 0.5).numpy())
    num_tuning = max(1, round(TUNING_SHARE * len(hits))) if len(settings) > 1 else 0
    if len(hits) <= num_tuning:
        raise UserError(f"{len(hits)} of the photos have boxes in the annotations, too few to score.")
    is_tuning = np.zeros(len(hits), dtype=bool)
    if num_tuning:
        is_tuning[subset_indices(len(hits), num_tuning)] = True
    best = int(np.stack(hits)[is_tuning].sum(0).argmax())
    scored = np.stack(hits)[~is_tuning, best]
    record = {
        "corloc": float(scored.mean()),
        "samples": len(scored),
        "tuning_samples": num_tuning,
        "layer": settings[best][0],
        "offset": settings[best][1],
        "protocol": "lost",
    }
    return Scored.with_interval(record, "corloc", hit_counts(scored.tolist()))
