"""Chooses one intensity window and one set of bands for a whole data set, from its values."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from ...core.errors import blaming_input
from ...models.image_modes import Pixels, colour_bands, is_deep, looks_like_alpha, without_no_data
from ...transforms.photos import Intensity

CLIPPED_SHARE = 0.001  # this share of the values lies beyond each end of the window
_SAMPLE_PIXELS = 4096  # taken from each image
_DROPPED_BITS = 11  # dropping these mantissa bits keeps the histogram small, and moves a value by under 0.03%
_NO_DATA = (-9999, -32768, -32767, 32767, 65535)  # values that mean "no data" by convention


@dataclass
class SensorSurvey:
    """A histogram of the images that have more than 8 bits, and whether second and fourth bands look like alpha."""

    values: Counter[float] = field(default_factory=Counter)
    num_deep: int = 0
    last_bands: Counter[tuple[int, bool]] = field(default_factory=Counter)  # images by (bands, looks like alpha)

    def merge(self, other: "SensorSurvey") -> None:
        self.values.update(other.values)
        self.num_deep += other.num_deep
        self.last_bands.update(other.last_bands)

    def add(self, pixels: Pixels, name: str, bands: Sequence[int] | None) -> None:
        if isinstance(pixels, Image.Image) and not is_deep(pixels) and pixels.mode != "RGBA":
            if max(bands or [0]) <= 3:
                return
            pixels = pixels.convert("RGBA" if pixels.has_transparency_data else "RGB")
        values = np.atleast_3d(pixels if isinstance(pixels, np.ndarray) else np.asarray(pixels))
        step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _SAMPLE_PIXELS))
        sample = values[::step, ::step]
        with blaming_input(f"{name} cannot be shown", ValueError):
            colours = without_no_data(colour_bands(sample, bands))
        if values.shape[2] in (2, 4):
            self.last_bands[values.shape[2], looks_like_alpha(np.asarray(sample[..., -1]))] += 1
        if values.dtype != np.uint8:
            self.num_deep += 1
            real = colours[np.isfinite(colours) & (np.abs(colours) < 1e30) & ~np.isin(colours, _NO_DATA)]
            rounded = (real.astype(np.float32).view(np.uint32) >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)
            found, counts = np.unique(rounded, return_counts=True)
            self.values.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))

    def window(self) -> list[float] | None:
        """Return the values to show as black and white, or None if no image has more than 8 bits."""
        values = sorted(self.values)
        # One value far from all the others is a fill, such as the 0 around a thermal scan.
        if len(values) > 16 and values[1] - values[0] > 2 * (values[-1] - values[1]):
            values = values[1:]
        if len(values) < 2:
            return None
        counts = [self.values[value] for value in values]
        low, high = np.quantile(values, [CLIPPED_SHARE, 1 - CLIPPED_SHARE], weights=counts, method="inverted_cdf")
        return [float(low), float(high)] if low < high else [values[0], values[-1]]

    def bands(self) -> list[int] | None:
        """Return the bands to keep, if most images end in one that would wrongly be taken for alpha."""
        for count, kept in ((4, [1, 2, 3]), (2, [1])):
            if self.last_bands[count, False] > self.last_bands[count, True]:
                return kept
        return None


def choose_intensity(
    survey: SensorSurvey, given: Intensity, known: Intensity | None = None, choose_window: bool = True
) -> tuple[Intensity, list[str]]:
    """Return an intensity and notices. What the user has `given` wins, then a model's `known` one, then the survey.

    Args:
        choose_window: Pass False when predicting, where one image's result must not depend on the others.
    """
    fixed = given.over(known)
    intensity = fixed.over(Intensity(survey.window() if choose_window else None, survey.bands()))
    notices = []
    if intensity.bands != fixed.bands:
        notices.append(
            f"The images' last band does not look like transparency, so it is left out. `--bands` chooses others than "
            f"{' '.join(map(str, intensity.bands or ()))}."
        )
    if survey.num_deep and intensity.window:
        low, high = intensity.window
        origin = "by the whole set's values"
        if fixed.window:
            origin = "as given" if given.window else "as in training"
        notices.append(
            f"{survey.num_deep} images have more than 8 bits. {low:.6g} is shown as black and {high:.6g} as white, "
            f"{origin}. `--intensity_window LOW HIGH` sets another window."
        )
    elif survey.num_deep:
        notices.append(
            f"{survey.num_deep} images have more than 8 bits, and there is no saved window for them, so each one's "
            "range is guessed alone. `--intensity_window LOW HIGH` sets one for all."
        )
    return intensity, notices
