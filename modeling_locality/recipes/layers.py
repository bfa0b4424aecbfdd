"""Laying one set of recipe keys over another, where some keys imply or displace others."""

import logging
from collections.abc import Mapping
from typing import Any

from ..core.storage import Json

logger = logging.getLogger(__name__)


def _is_set(layer: Mapping[str, Any], name: str) -> bool:
    return str(layer.get(name)).lower() not in ("none", "null", "~", "")


def overridden(base: Mapping[str, Any], *layers: Mapping[str, Any]) -> Json:
    """Return `base` with each layer's keys in turn.

    A length in minutes displaces an earlier one in steps, and the reverse. An interval brings its strategy along.
    """
    values = dict(base)
    for layer in layers:
        if _is_set(layer, "max_minutes"):
            values.pop("max_steps", None)
            values.pop("num_train_epochs", None)
        if _is_set(layer, "max_steps") or _is_set(layer, "num_train_epochs"):
            values.pop("max_minutes", None)
        steps = str(values.get("max_steps"))
        if _is_set(layer, "num_train_epochs") and "max_steps" not in layer and steps.isdigit():
            logger.warning(f"`num_train_epochs` has no effect beside `max_steps: {steps}`. Add `--max_steps -1`.")
        values |= layer
        for kind in ("eval", "save", "logging"):
            interval, strategy = f"{kind}_steps", f"{kind}_strategy"
            if not _is_set(layer, interval):
                continue
            if strategy not in layer:
                if values.get(strategy) != "best":
                    values[strategy] = "steps"
            elif str(getattr(layer[strategy], "value", layer[strategy])).lower() != "steps":
                logger.warning(f"`{interval}` has no effect with `{strategy}: {layer[strategy]}`.")
    return values
