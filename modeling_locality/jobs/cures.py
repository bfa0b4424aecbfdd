"""The cures that `convert` can apply without training."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from ..backbones.loading import open_backbone
from ..core.errors import UserError, some
from ..core.parsing import keys_of
from ..core.validation import checked_size, require_choice
from ..data.decoding.photos import Intensity
from ..data.inputs import find_images
from ..data.options import DataOptions, MaskOptions
from ..features.registers import MAX_IMAGES, MIN_COSINE, calibrate
from ..models.modeling_base import SegmentationModel
from ..protocols.readout_choice import ReadoutChoice, choose_readout
from .in_memory import data_location
from .options import values_of


@dataclasses.dataclass(kw_only=True, frozen=True)
class CureOptions:
    """What to cure.

    Attributes:
        test_time_registers: Remove outlier tokens, calibrating on the photos of `data`. 16 are enough.
        min_cosine: How close the image's vector must stay to the original while calibrating.
        readout: `auto` chooses `readout_blocks` and `readout_smoothing` on the training masks of `data`.
        input_size: Choose the readout for photos of this shorter side, or height and width. By default their own.
        device: By default the accelerator, if there is one.
    """

    test_time_registers: bool = False
    min_cosine: float = MIN_COSINE
    readout: str | None = None
    input_size: int | Sequence[int] | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.readout is not None:
            require_choice("readout", self.readout, ["auto"])
        if self.input_size is not None:
            checked_size("input_size", self.input_size)


OPTION_CLASSES = (CureOptions, DataOptions, MaskOptions)


class Cures:
    """Takes its own options out of `convert`'s, and leaves the `config_fields`.

    Attributes:
        register_outcome: After `apply`, how the test-time register went, in words.
        readout_choice: After `apply`, the candidates and their scores.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        own = {name for owner in OPTION_CLASSES for name in keys_of(owner)}
        self.config_fields = {name: value for name, value in options.items() if name not in own}
        given = {name: value for name, value in options.items() if name in own and value is not None}
        if "data" in given:
            given["data"] = data_location(given["data"])
        self.settings = CureOptions(**values_of(CureOptions, given))
        self.reading, self.masks = values_of(DataOptions, given), values_of(MaskOptions, given)
        self.register_outcome: str | None = None
        self.readout_choice: ReadoutChoice | None = None
        self._check()

    @property
    def are_wanted(self) -> bool:
        return self.settings.test_time_registers or self.settings.readout is not None

    def _check(self) -> None:
        if self.are_wanted != ("data" in self.reading):
            raise UserError(
                "`--data` and a cure go together: `--test_time_registers` calibrates on its photos, and "
                "`--readout auto` chooses on its masks."
            )
        unused = [f"`{name}`" for name in (*self.reading, *self.masks)]
        if unused and not self.are_wanted:
            raise UserError(f"{some(unused)} would have no effect without `--data`.")
        if self.settings.input_size is not None and not self.settings.readout:
            raise UserError("`input_size` is for `--readout auto`. To build the model for a size, give `image_size`.")
        if self.settings.readout and self.config_fields.keys() & {"readout_blocks", "readout_smoothing"}:
            raise UserError("`--readout auto` chooses `readout_blocks` and `readout_smoothing`. Leave those out.")

    def apply(self, model: PreTrainedModel) -> PreTrainedModel:
        """Return one of our models cured. The register comes first, as it changes what the blocks hold."""
        settings = self.settings
        if settings.readout and not hasattr(model.config, "readout_blocks"):
            raise UserError("A readout averages blocks on one grid, and each stage of Swin has its own.")
        if settings.readout and isinstance(model, SegmentationModel):
            raise UserError("This segmenter's head was trained on its present readout. Choose one for its backbone.")
        if settings.test_time_registers:
            reading = {name: value for name, value in self.reading.items() if name != "data"}
            trained = Intensity.of(model.image_processor)
            photos = find_images(self.reading["data"], MAX_IMAGES, "train", trained, **reading)
            model, self.register_outcome = calibrate(model, photos, settings.min_cosine)
        if settings.readout:
            data, masks = DataOptions(**self.reading), MaskOptions(**self.masks)
            self.readout_choice = choose_readout(*open_backbone(model), data, masks, settings.input_size)
            winner = self.readout_choice.winner
            model.config.readout_blocks = list(winner.blocks) if winner else None
            model.config.readout_smoothing = winner.smoothing if winner else 0.0
        return model
