"""A study file, as the list of runs that it asks for."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import NewerFormat, UserError, suggest
from ...core.parsing import coerce
from ...core.yaml_files import read_mapping
from ...recipes.files import locate, read_recipe_file
from ...recipes.layers import overridden
from ...recipes.recipe import Recipe

_KEYS = ("study_version", "recipe", "set", "seeds", "grid", "conditions", "published")


@dataclass(frozen=True)
class Condition:
    name: str
    levels: dict[str, str]  # by factor
    keys: dict[str, Any]
    seeds: list[int]
    published: str = ""


@dataclass(frozen=True)
class Study:
    name: str
    path: Path
    recipe: str | None
    shared_keys: dict[str, Any]
    conditions: list[Condition]

    @classmethod
    def load(cls, name: str, overrides: Mapping[str, Any] | None = None) -> "Study":
        """`overrides` change the base recipe, except `seeds`, which replaces every list of seeds."""
        path, short_name = locate(name)
        content, overrides = read_mapping(path), dict(overrides or {})
        for key in content:
            if key not in _KEYS:
                raise UserError(f"{path} has the key `{key}`; a study's are {', '.join(_KEYS)}.{suggest(key, _KEYS)}")
        if content.get("study_version", "1") != "1":
            raise NewerFormat(path)
        if ("grid" in content) == ("conditions" in content):
            raise UserError(f"{path} needs either `grid` or `conditions`.")
        flagged_seeds = overrides.pop("seeds", None)
        found = _grid(content["grid"]) if "grid" in content else _named(content["conditions"])
        published = _mapping(content.get("published", {}), "published")
        unknown = published.keys() - found.keys()
        if unknown:
            raise UserError(f"`published` names {unknown.pop()!r}; the conditions are {', '.join(found)}.")
        conditions = []
        for title, (levels, keys) in found.items():
            written_seeds = keys.pop("seeds", content.get("seeds", ["0"]))
            seeds = _seeds(written_seeds if flagged_seeds is None else flagged_seeds)
            conditions.append(Condition(title, levels, keys, seeds, str(published.get(title, ""))))
        if len({_folder_name(condition.name).casefold() for condition in conditions}) < len(conditions):
            raise UserError("Two conditions would share a folder. Give them names that differ in letters or digits.")
        shared_keys = _mapping(content.get("set", {}), "set") | overrides
        for condition in conditions:
            clashes = condition.keys.keys() & overrides.keys()
            if clashes:
                raise UserError(f"`{clashes.pop()}` is what the condition {condition.name!r} sets, so no flag can.")
            reserved = {*condition.keys, *shared_keys} & {"seed", "output_dir", "push_to_hub"}
            if reserved:
                cure = "For seeds, use `seeds`; to publish a run, `locality push`."
                raise UserError(f"A study cannot set `{reserved.pop()}` for its runs. {cure}")
        return cls(short_name, path, content.get("recipe"), shared_keys, conditions)

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(seed for condition in self.conditions for seed in condition.seeds))

    def folder(self, root: Path, condition: Condition, seed: int) -> Path:
        return root / _folder_name(condition.name) / f"seed-{seed}"

    def recipes(self, root: Path) -> list[Recipe]:
        """Seed by seed, so that a study stopped early has whole comparisons."""
        recipes = []
        for seed, condition in itertools.product(self.seeds, self.conditions):
            if seed not in condition.seeds:
                continue
            keys = dict(condition.keys)
            base = keys.pop("recipe", self.recipe)
            if not isinstance(base, str):
                raise UserError(f"{self.path} needs a `recipe` to start from.")
            own = {"seed": seed, "output_dir": str(self.folder(root, condition, seed))}
            recipes.append(
                Recipe.of(overridden(read_recipe_file(locate(base, self.path)[0]), self.shared_keys, keys, own))
            )
        return recipes


Found = dict[str, tuple[dict[str, str], dict[str, Any]]]  # a condition's name -> its levels and its keys


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", name).strip("._") or "_"


def _seeds(written: object) -> list[int]:
    seeds: list[int] = coerce("seeds", written, list[int])
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"`seeds` must list distinct numbers; got {seeds}.")
    return seeds


def _mapping(value: object, what: str) -> dict[str, Any]:
    if value == "":  # a name with nothing after it
        return {}
    if not isinstance(value, dict):
        raise UserError(f"In a study, `{what}` must be a mapping; got {value!r}.")
    return dict(value)


def _named(conditions: object) -> Found:
    found: Found = {}
    for name, written in _mapping(conditions, "conditions").items():
        keys = _mapping(written, name)
        levels = _mapping(keys.pop("factors", {}), "factors")
        found[name] = {factor: str(level) for factor, level in levels.items()}, keys
    if not found:
        raise UserError("`conditions` is empty.")
    return found


def _grid(grid: object) -> Found:
    """A factor is a recipe key with a list of values, or any name with a mapping from levels to keys."""
    factors = {
        factor: {str(value): {factor: value} for value in levels}
        if isinstance(levels, list)
        else {level: _mapping(keys, level) for level, keys in _mapping(levels, factor).items()}
        for factor, levels in _mapping(grid, "grid").items()
    }
    if not factors or not all(factors.values()):
        raise UserError("`grid` needs factors, each with at least one level.")
    found: Found = {}
    for combination in itertools.product(*factors.values()):
        levels = dict(zip(factors, combination, strict=True))
        pairs = [pair for factor, level in levels.items() for pair in factors[factor][level].items()]
        if len(dict(pairs)) < len(pairs):
            raise UserError(f"Two factors of the grid set the same key, at {levels}.")
        found[" ".join(f"{factor}={level}" for factor, level in levels.items())] = levels, dict(pairs)
    return found
