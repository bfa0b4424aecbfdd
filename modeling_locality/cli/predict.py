from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..conversion.converter import load_task_model
from ..data.collation import checked_size
from ..data.images import IMAGE_SUFFIXES
from ..data.loading import load_photos
from ..data.options import DataOptions
from ..errors import UserError
from ..inference.devices import choose_device, evaluating, precision
from ..inference.iteration import progress
from ..inference.predicting import write_labels, write_masks
from .flags import Parser, options_from

_UNUSED = ("data", "train_split", "holdout_fraction", "label_column", "class_names", "max_train_samples")


def _from_several(names: Sequence[str], sources: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Each row's name starts with its folder's, since two folders may hold the same file names."""
    for name, rows in zip(names, sources, strict=True):
        path = Path(name).resolve()
        folder = path.parent.name if path.suffix.lower() in IMAGE_SUFFIXES else path.name
        yield from (row | {"name": f"{folder or '.'}/{row['name']}"} for row in rows)


def run(arguments: Sequence[str]) -> None:
    parser = Parser("predict")
    parser.add_argument("model", help="A classifier or a segmenter: a Hub id or a folder.")
    parser.add_argument("images", nargs="+", help="Photos, folders, zips or Hub ids.")
    parser.flag("output_dir", str, "Where the predictions go.", required=True)
    parser.flag("top_k", int, "Labels per photo, for a classifier.", 1)
    parser.flag("batch_size", int, "Photos per forward pass, for a classifier.", 16)
    parser.flag("tile_size", int | list[int], "Segment in tiles of this size. Very large photos always are.")
    parser.flag("device", str, "By default the accelerator, if there is one.")
    parser.flag("bf16", bool, "Run under bfloat16 autocast.", False)
    parser.flags_of(DataOptions, omit=_UNUSED)
    parsed = parser.parse(arguments)
    if min(parsed.top_k, parsed.batch_size) < 1:
        raise UserError("`top_k` and `batch_size` must be at least 1.")

    model, processor = load_task_model(parsed.model)
    model.to(choose_device(parsed.device))
    sources = [load_photos(options_from(parsed, DataOptions, data=name), "all").rows["all"] for name in parsed.images]
    rows = progress(sources[0] if len(sources) == 1 else _from_several(parsed.images, sources), "Predicting")
    folder = Path(parsed.output_dir)
    with evaluating(model), precision(model, parsed.bf16):
        if hasattr(model, "classifier"):
            written = write_labels(model, processor, rows, folder, parsed.top_k, parsed.batch_size)
        else:
            tile_size = None if parsed.tile_size is None else checked_size("tile_size", parsed.tile_size)
            written = write_masks(model, processor, rows, folder, tile_size)
    print(f"Predictions: {written}")
