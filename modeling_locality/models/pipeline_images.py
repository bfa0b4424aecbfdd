"""Letting our image processor read a pipeline's input.

transformers' image pipelines convert to 8-bit RGB before any processor sees the image, which turns a 16-bit one white,
and they have no hook for that. So their `preprocess` is wrapped. It is unchanged for every other processor.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

_PIPELINES = ("ImageClassificationPipeline", "ImageSegmentationPipeline", "ImageFeatureExtractionPipeline")


def _reading_first(preprocess: Callable) -> Callable:
    @wraps(preprocess)
    def wrapped(pipeline: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        read = getattr(pipeline.image_processor, "read_for_pipeline", None)
        return preprocess(pipeline, image if read is None else read(image), *args, **kwargs)

    return wrapped


def let_processors_read(must_import: bool) -> None:
    """Wrap the pipelines once. They are slow to import, so without `must_import` only if they are in use."""
    if not must_import and "transformers.pipelines" not in sys.modules:
        return
    for name in _PIPELINES:
        pipeline = getattr(import_module("transformers.pipelines"), name, None)
        if pipeline is not None and not hasattr(pipeline, "lets_processors_read"):
            pipeline.preprocess, pipeline.lets_processors_read = _reading_first(pipeline.preprocess), True
