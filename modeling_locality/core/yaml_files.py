"""Reads a YAML mapping and leaves every value as text, for `options.coerce` to convert."""

from pathlib import Path
from typing import Any

import yaml

from .errors import UserError, blaming_input
from .storage import read_text

MAX_YAML_BYTES = 2**20
_MAX_VALUES = 100_000  # YAML aliases could otherwise expand a small file without bound


class Quoted(str):
    """Text that was written in quotes. `"none"` in quotes is a word, whereas a bare `none` is null."""


def read_mapping(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is over {MAX_YAML_BYTES // 2**20} MiB, too large for a file of settings.")
    budget = iter(range(_MAX_VALUES))

    def build(node: yaml.Node) -> Any:
        if next(budget, None) is None:
            raise UserError(f"{path} expands to over {_MAX_VALUES} values, too many for a file of settings.")
        if isinstance(node, yaml.ScalarNode):
            return Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{path}, line {key.start_mark.line + 1}: a key must be text.")
            if key.value in mapping:
                raise UserError(f"{path}, line {key.start_mark.line + 1}: `{key.value}` is set twice.")
            mapping[key.value] = build(value)
        return mapping

    with blaming_input(f"{path} is not valid YAML", yaml.YAMLError, RecursionError):
        root = yaml.compose(read_text(path), yaml.BaseLoader)
        content = root and build(root)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return content
