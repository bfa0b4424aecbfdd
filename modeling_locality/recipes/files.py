"""Reading recipe and study files, with their `extends` chain. Values stay text until their key's type is known."""

from pathlib import Path
from typing import Any

import yaml

from ..core.errors import UserError, blaming_input, suggest
from ..core.resources import shipped
from ..core.storage import read_text
from .values import Quoted

MAX_RECIPE_BYTES = 2**20
_MAX_VALUES = 100_000  # aliases could otherwise expand a small file without bound
RECIPE_VERSION = 1


def shipped_names() -> list[str]:
    root = shipped("configs")
    names = (path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.yaml"))
    return sorted(name for name in names if not name.startswith("accelerate/"))


def locate(name: str, beside: Path | None = None) -> tuple[Path, str]:
    """A recipe's file and its short name. `name` is a path (relative to the file `beside`) or a shipped name."""
    root = shipped("configs").resolve()
    given = Path(name).expanduser()
    for base in (beside.parent if beside else Path(), root):
        for path in (base / given, base / f"{given}.yaml"):
            if path.is_file() and path.resolve() != beside:
                path = path.resolve()
                short = path.relative_to(root) if path.is_relative_to(root) else Path(path.name)
                return path, short.with_suffix("").as_posix()
    names = shipped_names()
    raise UserError(f"There is no recipe {name!r}.{suggest(name, names) or ' Shipped are: ' + ', '.join(names) + '.'}")


def read_mapping(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over {MAX_RECIPE_BYTES // 2**20} MiB, too large to be a recipe.")
    budget = iter(range(_MAX_VALUES))

    def build(node: yaml.Node) -> Any:
        if next(budget, None) is None:
            raise UserError(f"{path} expands to over {_MAX_VALUES} values, too many for a recipe.")
        if isinstance(node, yaml.ScalarNode):
            return Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in mapping:
                fault = f"`{key.value}` is set twice" if isinstance(key, yaml.ScalarNode) else "a key must be text"
                raise UserError(f"{path}, line {key.start_mark.line + 1}: {fault}.")
            mapping[key.value] = build(value)
        return mapping

    with blaming_input(f"{path} is not valid YAML", yaml.YAMLError, RecursionError):
        root = yaml.compose(read_text(path), yaml.BaseLoader)
        content = root and build(root)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return content


def read_recipe_file(path: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path in chain:
        raise UserError(f"Recipes extend each other in a circle: {' -> '.join(p.name for p in (*chain, path))}.")
    written = read_mapping(path)
    values = {key.replace("-", "_"): value for key, value in written.items()}
    if len(values) < len(written):
        raise UserError(f"{path} sets a key twice, once with dashes and once with underscores.")
    version = values.pop("recipe_version", str(RECIPE_VERSION))
    if version not in map(str, range(1, RECIPE_VERSION + 1)):
        raise UserError(f"{path} has `recipe_version: {version}`, from a newer release. Upgrade modeling-locality.")
    parent = values.pop("extends", None)
    if parent is None:
        return values
    if not isinstance(parent, str):
        raise UserError(f"In {path}, `extends` must name one recipe.")
    return read_recipe_file(locate(parent, beside=path)[0], (*chain, path)) | values
