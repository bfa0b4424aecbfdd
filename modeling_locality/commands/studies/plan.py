"""Reads a study file, and lists the runs that it asks for."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...analysis.protocols.options import EvaluationOptions
from ...core.errors import NewerFormat, UserError, suggest
from ...core.files import SCORES_FILE
from ...core.options import coerce, parse_options, require_choice
from ...core.yaml_files import read_mapping
from ...data.options import DataOptions, MaskOptions
from ..evaluate import PROTOCOLS
from ..recipes.files import locate, overridden, read_recipe_file
from ..recipes.recipe import Recipe

_KEYS = ("study_version", "recipe", "set", "seeds", "grid", "conditions", "evaluate", "published")


@dataclass
class Condition:
    """One variant of the base recipe, which is trained once for each seed."""

    name: str
    levels: dict[str, str]  # such as {"pooling": "prr"}; a main effect pairs conditions that differ in one factor
    keys: dict[str, Any]  # the recipe keys that it sets, still as text
    seeds: list[int] = field(default_factory=list)
    published: str = ""  # a figure from a paper, to show beside ours


@dataclass(frozen=True)
class Study:
    name: str
    path: Path
    recipe: str | None
    shared_keys: dict[str, Any]
    conditions: list[Condition]
    evaluation: dict[str, Any]  # a `protocol` that scores each finished run, and further flags of `evaluate`

    @classmethod
    def load(cls, name: str, overrides: Mapping[str, Any] | None = None) -> "Study":
        """Read a study file. `overrides` change the base recipe, except `seeds`, which replaces every list of seeds."""
        path, short_name = locate(name)
        content = read_mapping(path)
        for key in content:
            if key not in _KEYS:
                raise UserError(f"{path} has the key `{key}`; a study's are {', '.join(_KEYS)}.{suggest(key, _KEYS)}")
        if content.get("study_version", "1") != "1":
            raise NewerFormat(path)
        if ("grid" in content) == ("conditions" in content):
            raise UserError(f"{path} needs either `grid` or `conditions`.")
        conditions = _read_grid(content["grid"]) if "grid" in content else _read_conditions(content["conditions"])
        names = [condition.name for condition in conditions]
        if len({_folder_name(name).casefold() for name in names}) < len(names):
            raise UserError("Two conditions would share a folder. Give them names that differ in letters or digits.")
        published = _mapping(content.get("published", {}), "published")
        if unknown := published.keys() - names:
            raise UserError(f"`published` names {unknown.pop()!r}; the conditions are {', '.join(names)}.")

        overrides = dict(overrides or {})
        given_seeds = overrides.pop("seeds", None)
        shared_keys = _mapping(content.get("set", {}), "set") | overrides
        for condition in conditions:
            written_seeds = condition.keys.pop("seeds", content.get("seeds", ["0"]))
            condition.seeds = _read_seeds(written_seeds if given_seeds is None else given_seeds)
            condition.published = str(published.get(condition.name, ""))
            if clashes := condition.keys.keys() & overrides.keys():
                raise UserError(f"`{clashes.pop()}` is what the condition {condition.name!r} sets, so no flag can.")
            if reserved := {*condition.keys, *shared_keys} & {"seed", "output_dir", "push_to_hub"}:
                advice = "For seeds, use `seeds`; to publish a run, `locality push`."
                raise UserError(f"A study cannot set `{reserved.pop()}` for its runs. {advice}")
        evaluation = _read_evaluation(content.get("evaluate", ""))
        return cls(short_name, path, content.get("recipe"), shared_keys, conditions, evaluation)

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(itertools.chain.from_iterable(condition.seeds for condition in self.conditions)))

    def folder(self, root: Path, condition: Condition, seed: int) -> Path:
        return root / _folder_name(condition.name) / f"seed-{seed}"

    def recipes(self, root: Path) -> list[Recipe]:
        """Return every run's recipe, ordered by seed, so that a study that stops early can compare all conditions."""
        recipes = []
        for seed, condition in itertools.product(self.seeds, self.conditions):
            if seed not in condition.seeds:
                continue
            keys = dict(condition.keys)
            base = keys.pop("recipe", self.recipe)
            if not isinstance(base, str):
                raise UserError(f"{self.path} needs a `recipe` to start from.")
            own = {"seed": seed, "output_dir": str(self.folder(root, condition, seed))}
            base_path, name = locate(base, self.path)
            recipes.append(Recipe.of(overridden(read_recipe_file(base_path), self.shared_keys, keys, own), name))
        return recipes


def scores_file(run: Path, evaluation: Mapping[str, Any]) -> Path:
    return run / evaluation["protocol"] / SCORES_FILE


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", name).strip("._") or "_"


def _read_seeds(written: object) -> list[int]:
    seeds: list[int] = coerce("seeds", written, list[int])
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"`seeds` must list distinct numbers; got {seeds}.")
    return seeds


def _mapping(value: object, what: str) -> dict[str, Any]:
    if value == "":  # in YAML, a key with nothing after its colon
        return {}
    if not isinstance(value, dict):
        raise UserError(f"In a study, `{what}` must be a mapping; got {value!r}.")
    return dict(value)


def _read_evaluation(written: object) -> dict[str, Any]:
    evaluation = {"protocol": written} if written and isinstance(written, str) else _mapping(written, "evaluate")
    if evaluation:
        flags = dict(evaluation)
        require_choice("protocol", flags.pop("protocol", None), PROTOCOLS)
        parse_options(flags, DataOptions, MaskOptions, EvaluationOptions)  # so that a mistake shows before training
    return evaluation


def _read_conditions(written: object) -> list[Condition]:
    conditions = []
    for name, written_keys in _mapping(written, "conditions").items():
        keys = _mapping(written_keys, name)
        factors = _mapping(keys.pop("factors", {}), "factors")
        conditions.append(Condition(name, {factor: str(level) for factor, level in factors.items()}, keys))
    if not conditions:
        raise UserError("`conditions` is empty.")
    return conditions


def _read_grid(grid: object) -> list[Condition]:
    """Return one condition for each combination of the factors' levels."""
    factors = {}  # the recipe keys of each level of each factor
    for factor, written in _mapping(grid, "grid").items():
        if isinstance(written, list):  # the factor is a recipe key, and the list holds its values
            factors[factor] = {str(value): {factor: value} for value in written}
        else:
            factors[factor] = {level: _mapping(keys, level) for level, keys in _mapping(written, factor).items()}
    if not factors or not all(factors.values()):
        raise UserError("`grid` needs factors, each with at least one level.")
    conditions = []
    for combination in itertools.product(*factors.values()):
        levels = dict(zip(factors, combination, strict=True))
        keys: dict[str, Any] = {}
        for factor, level in levels.items():
            if keys.keys() & factors[factor][level].keys():
                raise UserError(f"Two factors of the grid set the same key, at {levels}.")
            keys |= factors[factor][level]
        name = " ".join(f"{factor}={level}" for factor, level in levels.items())
        conditions.append(Condition(name, levels, keys))
    return conditions
