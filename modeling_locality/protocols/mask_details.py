"""What must be known to compare one segmentation score with another."""

import dataclasses

from ..core.storage import Json
from ..data.decoding.masks import MaskFormat
from ..models import LocalityImageProcessor


def mask_details(processor: LocalityImageProcessor, mask_format: MaskFormat) -> Json:
    return {
        "scored_at": "each mask's own size, from one confusion matrix",
        "input_size": dict(processor.size) if processor.do_resize else "each photo's own size",
        "mask_format": dataclasses.asdict(mask_format),
    }
