"""Writing a model's predictions for photos."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ..data.overlays import PALETTE, mask_image, overlay
from ..errors import UserError
from ..storage import write_csv
from .devices import to_model
from .iteration import batched
from .segmenting import segment

LEGEND_FILE = "legend.csv"

Rows = Iterable[Mapping[str, Any]]


def write_labels(model: Any, processor: Any, rows: Rows, folder: Path, top_k: int, batch_size: int) -> Path:
    """`predictions.csv`: `file, label, score`, then `label_2, score_2` and so on."""
    top_k, table = min(top_k, model.config.num_labels), []
    for batch in batched(rows, batch_size):
        pixel_values = processor([row["image"] for row in batch], return_tensors="pt").pixel_values
        logits = model(pixel_values=to_model(pixel_values, model)).logits.float()
        is_multi_label = model.config.problem_type == "multi_label_classification"
        best = (logits.sigmoid() if is_multi_label else logits.softmax(1)).topk(top_k)
        for row, scores, ids in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            pairs = ((model.config.id2label[index], round(score, 6)) for index, score in zip(ids, scores, strict=True))
            table.append([row["name"], *(cell for pair in pairs for cell in pair)])
    header = [
        "file",
        "label",
        "score",
        *(f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "score")),
    ]
    write_csv(folder / "predictions.csv", header, table)
    return folder / "predictions.csv"


def write_masks(model: Any, processor: Any, rows: Rows, folder: Path, tile_size: Sequence[int] | None) -> Path:
    """`masks/NAME.png` of class ids and `overlays/NAME.jpg`, at each photo's own size, with `legend.csv`."""
    if not (folder / LEGEND_FILE).exists() and any((folder / name).exists() for name in ("masks", "overlays")):
        raise UserError(f"{folder} has masks that `predict` did not write and could overwrite. Choose another folder.")
    colors = (f"#{PALETTE[index % 256].tobytes().hex()}" for index in range(model.config.num_labels))
    legend = [(index, model.config.id2label[index], color) for index, color in enumerate(colors)]
    write_csv(folder / LEGEND_FILE, ("id", "label", "color"), legend)
    taken: set[str] = set()
    for row in rows:
        mask, _ = segment(model, processor, row["image"], tile_size)
        name = PurePosixPath(row["name"])
        # `a.jpg` and `a.png` must not share a mask.
        stems = (str(name.with_suffix("")), str(name), f"{name}.{len(taken)}")
        taken.add((stem := next(stem for stem in stems if stem.casefold() not in taken)).casefold())
        mask_path, overlay_path = folder / "masks" / f"{stem}.png", folder / "overlays" / f"{stem}.jpg"
        for path in (mask_path, overlay_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        mask_image(mask, model.config.num_labels).save(mask_path)
        overlay(row["image"], mask).save(overlay_path, quality=90)
    return folder
