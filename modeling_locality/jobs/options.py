from typing import Any

from ..core.parsing import coerce, keys_of


def values_of(owner: type, options: dict[str, Any]) -> dict[str, Any]:  # MOVED: use core.parsing.parse_options
    keys = keys_of(owner)
    return {name: coerce(name, value, keys[name].annotation) for name, value in options.items() if name in keys}
