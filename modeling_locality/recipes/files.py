"""Reading recipe and study files, with their `extends` chain. Values stay text until their key's type is known."""

from pathlib import Path
from typing import Any

from ..core.errors import UserError, suggest
from ..core.resources import shipped
from ..core.yaml_files import read_mapping
from .layers import overridden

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
        return overridden({}, values)
    if not isinstance(parent, str):
        raise UserError(f"In {path}, `extends` must name one recipe.")
    return overridden(read_recipe_file(locate(parent, beside=path)[0], (*chain, path)), values)
