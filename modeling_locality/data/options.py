"""The options that say how to read a data set. Recipes and commands share them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from ..core.errors import UserError, some
from ..core.options import NOT_A_RECIPE_KEY, Options
from ..core.run_record import SeenPhotos
from ..transforms.photos import Intensity


@dataclass(kw_only=True, frozen=True)
class DataOptions(Options):
    """Where the data is and which part of it to use.

    Attributes:
        data: A Hub id, a folder, a zip, one image or parquet file, `demo:digits` or `demo:photos`.
        data_config: The subset of a Hub data set.
        streaming: Stream a Hub or parquet data set instead of storing it.
        train_split: The split to train on. By default, the one named like `train`.
        eval_split: The split to score. By default validation, else a labelled test split, else a held-out tenth.
        holdout_fraction: Score this share of the training split instead. With 0, train on all and score nothing.
        image_column: The column of the images.
        label_column: The column of the labels or masks.
        class_names: Names in id order, or a file that lists them.
        max_train_samples: Use a fixed random subset of this size.
        max_eval_samples: Score a fixed random subset of this size.
        check_data: Decode every image before starting.
        skip_bad_files: Leave out unreadable, unlabelled and unpaired files instead of stopping.
        ignore_exif: Read photos as stored, not turned upright.
        bands: The three bands to use, or the one, counted from 1.
        intensity_window: The values to show as black and white, in images of over 8 bits. By default from the data.
        run_length_order: Whether a CSV file's runs count down the `columns` or along the `rows`. By default, as fits.
        seen: The photos that the model's run has seen. Its holdout is scored again, and its training photos are not.
        is_sparse: Tells the readers that `sparse_labels` was given.
        unlabeled_photos: The keys of the photos of `unlabeled_data`. Where these lack labels, they are left out.
    """

    data: str = ""
    data_config: str | None = None
    streaming: bool = False
    train_split: str | None = None
    eval_split: str | None = None
    holdout_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    image_column: str | None = None
    label_column: str | None = None
    class_names: list[str] | None = None
    max_train_samples: PositiveInt | None = None
    max_eval_samples: PositiveInt | None = None
    check_data: bool = True
    skip_bad_files: bool = False
    ignore_exif: bool = False
    bands: list[int] | None = None
    intensity_window: list[float] | None = None
    run_length_order: Literal["columns", "rows"] | None = None
    seen: SeenPhotos = field(default=SeenPhotos(), metadata=NOT_A_RECIPE_KEY)
    is_sparse: bool = field(default=False, metadata=NOT_A_RECIPE_KEY)
    unlabeled_photos: frozenset[str] = field(default=frozenset(), metadata=NOT_A_RECIPE_KEY)

    @property
    def intensity(self) -> Intensity:
        return Intensity(self.intensity_window, self.bands)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bands is not None and (len(self.bands) not in (1, 3) or min(self.bands) < 1):
            raise UserError(f"`bands` must be three numbers or one, counted from 1; got {self.bands}.")
        window = self.intensity_window
        if window is not None and (len(window) != 2 or window[0] >= window[1]):
            raise UserError(f"`intensity_window` must be a low and a higher value; got {window}.")
        if self.holdout_fraction is not None and self.eval_split:
            raise UserError("`holdout_fraction` and `eval_split` both choose what is scored. Give one of them.")


@dataclass(kw_only=True, frozen=True)
class MaskOptions(Options):
    """How mask values become class ids.

    Attributes:
        ignore_index: The mask value (with a colour map, the class id) that is neither trained on nor scored.
        reduce_labels: Ignore 0 and subtract 1 from the other values, as ADE20K needs.
        color_map: A file with one class per line, its name and its colour; or `voc`.
        label_map: `threshold` (two classes, split at 128), `compact` (renumber what is found), `coco_stuff`, `indices`.
        sparse_labels: The labels are clicks or scribbles, so unmarked pixels are ignored and not background.
    """

    ignore_index: int | None = None
    reduce_labels: bool = False
    color_map: str | None = None
    label_map: Literal["threshold", "compact", "coco_stuff", "indices"] | None = None
    sparse_labels: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.reduce_labels, self.color_map, self.label_map))) > 1:
            raise UserError("`reduce_labels`, `color_map` and `label_map` each renumber the masks. Give one of them.")

    @property
    def renumbers(self) -> bool:
        """Whether class ids differ from the values that the masks store."""
        return bool(self.reduce_labels or self.color_map or self.label_map not in (None, "indices"))


@dataclass(kw_only=True, frozen=True)
class UnlabeledOptions:
    """Photos that a segmenter learns from without masks.

    Attributes:
        unlabeled_data: A folder, zip or Hub id of photos without masks. It may be `data` itself, or contain it.
    """

    unlabeled_data: str | None = None


def require_no_mask_options(masks: MaskOptions, reader: str) -> None:
    """Refuse mask options that were given to a `reader` of plain photos, which would silently ignore them."""
    given = [f"`{name}`" for name, value in vars(masks).items() if value != getattr(MaskOptions, name)]
    if given:
        raise UserError(f"Mask options do not apply to {reader}, which reads no masks. Leave out {some(given)}.")
