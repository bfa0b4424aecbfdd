"""The files of `locality features`, written photo by photo."""

from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

from ..core.files import FEATURES_FOLDER, PCA_FOLDER
from ..core.locations import take_stem
from ..core.output_folder import OutputFolder
from ..core.progress import progress
from ..features.patches import PatchBatch
from ..features.pca import Palette, PatchSample

_LONGEST_PICTURE = 1024


def require_free_for_features(output: OutputFolder) -> None:
    output.require_free(f"{FEATURES_FOLDER}/**/*.safetensors", f"{PCA_FOLDER}/**/*.png")


def write_features(batches: Iterable[PatchBatch], output: OutputFolder, mask_background: bool = False) -> Path:
    """Write `features/NAME.safetensors`, and then, once the colours are fitted to all photos, `pca/NAME.png`."""
    require_free_for_features(output)
    sample, stems, taken = PatchSample(), [], set[str]()
    for batch in batches:
        sample.add(batch.patches, batch.outliers)
        with output.writing("the features") as stage:
            for patches, pooled, outliers, frame in zip(*batch, strict=True):
                stems.append(take_stem(frame.name, taken))
                path = stage / FEATURES_FOLDER / f"{stems[-1]}.safetensors"
                path.parent.mkdir(parents=True, exist_ok=True)
                tensors = {"patches": patches.contiguous(), "pooled": pooled.contiguous(), "outliers": outliers}
                height, width = frame.extent
                save_file(tensors, path, {"name": frame.name, "height": str(height), "width": str(width)})
    palette = Palette(sample, mask_background)
    for stem in progress(stems, "Drawing"):
        with safe_open(output.path / FEATURES_FOLDER / f"{stem}.safetensors", "pt") as file:
            colors, size = (
                palette.colors(file.get_tensor("patches")),
                [int(file.metadata()[side]) for side in ("width", "height")],
            )
        scale = min(1.0, _LONGEST_PICTURE / max(size))
        width, height = (max(1, round(side * scale)) for side in size)
        picture = Image.fromarray((255 * colors).round().byte().numpy()).resize(
            (width, height), Image.Resampling.NEAREST
        )
        with output.writing("the pictures") as stage:
            path = stage / PCA_FOLDER / f"{stem}.png"
            path.parent.mkdir(parents=True)
            picture.save(path)
    return output.path
