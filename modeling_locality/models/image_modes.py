"""Any PIL image as the RGB picture that a viewer would show."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """PIL's own conversion clips deep images at 255, which turns them white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    if image.mode.startswith("I;16"):
        white = 4095.0 if peak <= 4095 else 65535.0  # 12-bit sensors write 16-bit files
    else:  # 32-bit integers and floats have no fixed range
        white = next(top for top in (1.0, 255.0, 65535.0, peak) if peak <= top)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def rgb_tensor(image: Image.Image) -> Tensor:
    """(3, height, width) uint8. Deep images are scaled to 8 bits, and transparent pixels show white."""
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
