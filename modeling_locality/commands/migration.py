"""Opening a run that an earlier release started, so that it resumes with the settings that it began with."""

from dataclasses import replace
from typing import Any

from ..core.run_record import RunRecord
from ..data.options import DataOptions
from ..tasks.settings import Settings
from .recipes.keys import AUTO_KEYS
from .recipes.recipe import Recipe


def migrate_data_options(options: DataOptions, record: RunRecord) -> DataOptions:
    """Return the options under which today's code reads the same images and classes as the recorded run did."""
    return replace(options, data_version=min(options.data_version, record.get("data_version", 1)))


def migrate(recipe: Recipe, stored: Recipe, record: RunRecord) -> tuple[Recipe, Settings]:
    """Return the recipe and the settings with which the stored run goes on.

    Shipped recipes change between releases, so the same command can give other keys than it did. If `recipe` differs
    from the stored one in more than those changes, it describes another run, and is returned as it is.
    """
    version = record.get("data_version", 1)
    values: dict[str, Any] = dict(recipe.values)
    for name in (*AUTO_KEYS, "cutmix_views"):
        if values.get(name) == "auto" and name not in stored.values:
            del values[name]  # the recipe has gained this key since
    # In format 1, `cifar100/fast` had no mimetic initialisation, and used mean pooling.
    if version == 1 and values.pop("mimetic_init", False) and "pooling" in stored.values:
        values.setdefault("pooling", stored.value("pooling"))
    as_started = Recipe(values)
    if as_started.differences(stored):
        return recipe, recipe.parse()

    settings = as_started.parse()
    settings = replace(settings, data=migrate_data_options(settings.data, record), data_version=version)
    if version == 1:
        settings = replace(settings, default_metric="loss")
    return as_started, settings
