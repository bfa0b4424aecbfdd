"""Laying one set of recipe keys over another, where an interval such as `save_steps` brings its strategy along."""

import logging
from collections.abc import Mapping
from typing import Any

from ..core.storage import Json

logger = logging.getLogger(__name__)


def overridden(base: Mapping[str, Any], *layers: Mapping[str, Any]) -> Json:
    """Return `base` with each layer's keys in turn."""
    values = dict(base)
    for layer in layers:
        values |= layer
        for kind in ("eval", "save", "logging"):
            interval, strategy = f"{kind}_steps", f"{kind}_strategy"
            if str(layer.get(interval)).lower() in ("none", "null", "~", ""):
                continue
            if strategy not in layer:
                if values.get(strategy) != "best":
                    values[strategy] = "steps"
            elif str(getattr(layer[strategy], "value", layer[strategy])).lower() != "steps":
                logger.warning(f"`{interval}` has no effect with `{strategy}: {layer[strategy]}`.")
    return values
