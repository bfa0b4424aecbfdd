"""The result of `extract_features`, and the files that `locality features` writes."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from ..analysis.features.frames import Frame
from ..analysis.features.patches import PatchBatch
from ..analysis.features.pca import Palette, PatchSample
from ..core.errors import UserError
from ..core.files import FEATURES_FOLDER, PCA_FOLDER
from ..core.locations import take_stem
from ..core.output_folder import OutputFolder
from ..core.progress import progress
from .maps import PICTURE_SUFFIXES, Colors, Drawable, Maps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Features(Drawable):
    """The patch features of some images, on a grid that covers each whole image. A notebook shows their PCA.

    Attributes:
        patches: (images, rows, columns, width), after the final LayerNorm. Prefix tokens are left out.
        pooled: (images, width): the model's own vector for each image.
        outliers: (images, rows, columns): whether a patch is a high-norm outlier in one of the later blocks.
        frames: Each image's `name`, its own `size`, and a small `photo`.
    """

    patches: Tensor
    pooled: Tensor
    outliers: Tensor
    frames: list[Frame]

    @property
    def names(self) -> list[str]:
        return [frame.name for frame in self.frames]

    def _one_by_one(self) -> Iterator[PatchBatch]:
        for index, frame in enumerate(self.frames):
            one = slice(index, index + 1)
            yield PatchBatch(self.patches[one], self.pooled[one], self.outliers[one], [frame])

    def pca(self, mask_background: bool = False) -> Colors:
        """Colour the patches by one PCA basis, fitted to all images without their outliers.

        Args:
            mask_background: Split the patches by the first component, and black out the group that lies more along
                the image borders. This suits photos of one object.
        """
        sample = PatchSample()
        for batch in self._one_by_one():
            sample.add(batch.patches, batch.outliers)
        palette = Palette(sample, mask_background)
        return Colors(palette.colors(self.patches), palette.foreground(self.patches), self.frames)

    def similarity(self, point: Sequence[float], image: int = 0) -> Maps:
        """Return the cosine of one patch with every patch of every image.

        Args:
            point: (x, y), in pixels of the image as it was given.
            image: The index of the image that the point is in.
        """
        if not -len(self.frames) <= image < len(self.frames):
            raise UserError(f"`image` must be an index of the {len(self.frames)} images; got {image}.")
        chosen = self.patches[image][self.frames[image].patch_at(point, self.patches.shape[1:3])]
        cosines = self.patches @ F.normalize(chosen, dim=0) / self.patches.norm(dim=-1).clamp_min(1e-12)
        return Maps(cosines, self.frames, "Similarity", {image % len(self.frames): point})

    def figure(self) -> "Figure":
        return self.pca().figure()

    def save(self, path: str | os.PathLike) -> Path:
        """Write the tensors as one `.safetensors`, the PCA as `.png`, `.svg` or `.pdf`, or the command's folder."""
        path = Path(path).expanduser()
        if path.suffix.lower() in PICTURE_SUFFIXES:
            return super().save(path)
        if path.suffix != ".safetensors":
            return write_features(self._one_by_one(), OutputFolder(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {"patches": self.patches, "pooled": self.pooled, "outliers": self.outliers}
        save_file(tensors, path, {"names": json.dumps(self.names)})
        return path

    def __repr__(self) -> str:
        return f"Features(patches={tuple(self.patches.shape)}, pooled={tuple(self.pooled.shape)})"


def require_free_for_features(output: OutputFolder) -> None:
    output.require_free(f"{FEATURES_FOLDER}/**/*.safetensors", f"{PCA_FOLDER}/**/*.png")


def write_features(batches: Iterable[PatchBatch], output: OutputFolder, mask_background: bool = False) -> Path:
    """Write `features/NAME.safetensors`, and then, once the colours are fitted to all photos, `pca/NAME.png`."""
    require_free_for_features(output)
    sample = PatchSample()
    stems = []
    taken: set[str] = set()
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
            colors = (255 * palette.colors(file.get_tensor("patches"))).round().byte().numpy()
            size = [int(file.metadata()[side]) for side in ("width", "height")]
        scale = min(1.0, 1024 / max(size))  # a picture has its photo's size, up to 1,024 pixels
        size = [max(1, round(side * scale)) for side in size]
        with output.writing("the pictures") as stage:
            path = stage / PCA_FOLDER / f"{stem}.png"
            path.parent.mkdir(parents=True)
            Image.fromarray(colors).resize(size, Image.Resampling.NEAREST).save(path)
    return output.path
