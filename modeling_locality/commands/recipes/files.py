"""Reading recipe and study files, with their `extends` chain. Values stay text until their key's type is known."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.errors import UserError, suggest
from ...core.locations import shipped
from ...core.yaml_files import read_mapping

logger = logging.getLogger(__name__)

RECIPE_VERSION = 1


def shipped_names() -> list[str]:
    root = shipped("configs")
    names = (path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.yaml"))
    return sorted(name for name in names if not name.startswith("accelerate/"))


def locate(name: str, beside: Path | None = None) -> tuple[Path, str]:
    """Return a recipe's file and its short name. `name` is a shipped name, or a path relative to the file `beside`."""
    root = shipped("configs").resolve()
    given = Path(name).expanduser()
    for base in (beside.parent if beside else Path(), root):
        for path in (base / given, base / f"{given}.yaml"):
            if path.is_file() and path.resolve() != beside:
                path = path.resolve()
                short = path.relative_to(root) if path.is_relative_to(root) else Path(path.name)
                return path, short.with_suffix("").as_posix()
    names = shipped_names()
    hint = suggest(name, names) or f" The shipped ones are {', '.join(names)}."
    raise UserError(f"There is no recipe {name!r}.{hint}")


def read_recipe_file(path: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return a file's keys on top of those of the recipe that it extends. `chain` holds the files that led here."""
    if path in chain:
        raise UserError(f"Recipes extend each other in a circle: {' -> '.join(p.name for p in (*chain, path))}.")
    written = read_mapping(path)
    values = {key.replace("-", "_"): value for key, value in written.items()}
    if len(values) < len(written):
        raise UserError(f"{path} sets a key twice, once with dashes and once with underscores.")
    version = values.pop("recipe_version", str(RECIPE_VERSION))
    if version != str(RECIPE_VERSION):
        raise UserError(f"{path} has `recipe_version: {version}`, from a newer release. Upgrade modeling-locality.")
    parent = values.pop("extends", None)
    if parent is None:
        return overridden({}, values)
    if not isinstance(parent, str):
        raise UserError(f"In {path}, `extends` must name one recipe.")
    parent_path, _ = locate(parent, beside=path)
    return overridden(read_recipe_file(parent_path, (*chain, path)), values)


def overridden(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with each of `overrides` applied in turn.

    Setting `max_minutes` removes an earlier length in steps or epochs, and the reverse. Such a length also removes
    an earlier `min_steps`. Setting an interval such as `eval_steps` also sets its strategy to `steps`.
    """
    values = dict(base)
    for override in overrides:
        given = {name for name, value in override.items() if str(value).lower() not in ("none", "null", "~", "")}
        if "max_minutes" in given:
            values.pop("max_steps", None)
            values.pop("num_train_epochs", None)
        if given & {"max_steps", "num_train_epochs"}:
            values.pop("max_minutes", None)
            values.pop("min_steps", None)
        steps = str(values.get("max_steps"))
        if "num_train_epochs" in given and "max_steps" not in override and steps.isdigit():
            logger.warning(f"`num_train_epochs` has no effect beside `max_steps: {steps}`. Add `--max_steps -1`.")
        values |= override
        for kind in ("eval", "save", "logging"):
            if f"{kind}_steps" not in given:
                continue
            key = f"{kind}_strategy"
            strategy = getattr(values.get(key), "value", values.get(key))  # Python callers may give an enum
            if key not in override and strategy != "best":
                values[key] = "steps"
            elif key in override and str(strategy).lower() != "steps":
                logger.warning(f"`{kind}_steps` has no effect with `{key}: {strategy}`.")
    return values
