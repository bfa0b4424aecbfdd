"""Opens a run that an earlier release stored. This is the only code that knows what those releases did otherwise."""

import glob
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..backbones.exported import find_export
from ..backbones.loading import ModelSource, source_name
from ..core import files
from ..core.errors import UserError
from ..core.locations import is_local_path
from ..core.run_record import Holdout, RunRecord, SeenPhotos
from ..core.storage import read_json, read_record
from ..data.loading import Data
from ..data.options import DataOptions
from ..data.records import Record
from ..data.sources.finding import find_source
from ..data.splitting import limit, select, subset_indices, train_split
from ..data.survey import Surveyor
from ..tasks.settings import Settings
from ..training.checkpoints import last_complete_checkpoint, list_checkpoints
from .recipes.files import read_recipe_file
from .recipes.keys import AUTO_KEYS
from .recipes.recipe import DATA_KEYS, Recipe

logger = logging.getLogger(__name__)


def migrate(recipe: Recipe, folder: Path) -> tuple[Recipe, Settings]:
    """Return the recipe and the settings with which the run in `folder` goes on.

    Shipped recipes change between releases, so the same command can give other keys than it did. If `recipe` differs
    from the stored one in more than those changes, it describes another run, and is returned as it is.
    """
    stored = Recipe.of(read_recipe_file(folder / files.RECIPE_FILE))
    record: RunRecord = read_record(folder / files.RUN_FILE)
    values: dict[str, Any] = dict(recipe.values)
    for name in (*AUTO_KEYS, "cutmix_views"):
        if values.get(name) == "auto" and name not in stored.values:
            del values[name]  # the recipe has gained this key since
    # In format 1, `cifar100/fast` had no mimetic initialisation, and used mean pooling.
    if version_of(record) == 1 and values.pop("mimetic_init", False) and "pooling" in stored.values:
        values.setdefault("pooling", stored.value("pooling"))
    # Up to format 3, `classification/finetune` cropped and mixed the photos, and had no least number of steps.
    if version_of(record) < 4 and values.pop("whole_photo", False):
        values.pop("min_steps", None)
        values |= {name: stored.value(name) for name in ("crop_scale", "auto_augment", "mix_prob")}
    if version_of(record) < 4 and "calibrate" not in stored.values:
        values.pop("calibrate", None)
    as_started = Recipe(values)
    if as_started.differences(stored, ignored=DATA_KEYS):
        return recipe, recipe.parse()

    settings = Recipe(values | _earlier_choices(values, record, folder)).parse()
    if _has_plain_gate(folder):
        settings = replace(settings, config=settings.config | {"gaussian_bias_gate_scale": None})
    if version_of(record) > 1:
        return as_started, settings
    # Format 1 chose the best checkpoint by the loss, and drew its holdout by another rule.
    is_cut = not (folder / files.RUN_RESULTS_FILE).exists()
    seen = seen_photos(folder, settings.data.data) if is_cut else SeenPhotos()
    return as_started, replace(settings, data=replace(settings.data, seen=seen), default_metric="loss")


def _earlier_choices(values: dict[str, Any], record: RunRecord, folder: Path) -> dict[str, Any]:
    """Return what `auto` chose when a segmenter's run began. Up to format 3, it chose by other rules than today's."""
    choices: dict[str, Any] = {}
    checkpoint = last_complete_checkpoint(folder)
    if checkpoint and values.get("input_size") == "auto":
        processor = read_json(checkpoint / files.PROCESSOR_FILE)
        choices["input_size"] = processor["size"]["shortest_edge"] if processor["do_resize"] else None
    if version_of(record) < 4 and values.get("cutmix_views") == "auto" and values.get("head_first_steps"):
        has_few_masks = int(record["conditions"]["training images"] or 0) <= 50
        choices["cutmix_views"] = has_few_masks or bool(values.get("unlabeled_data"))
    return choices


def _has_plain_gate(folder: Path) -> bool:
    """Say whether the run's checkpoints store a Gaussian bias's gate as a plain factor, as formats 1 to 3 did."""
    checkpoint = last_complete_checkpoint(folder)
    config = read_json(checkpoint / files.CONFIG_FILE) if checkpoint else {}
    return bool(config.get("gaussian_bias_gate")) and config.get("gaussian_bias_gate_scale") is None


def version_of(record: RunRecord) -> int:
    return record.get("data_version", 1)


def rereadings(record: RunRecord, settings: Settings, data: Data) -> list[str]:
    """Return how today's rules read a stored run's images otherwise, beyond what its recorded conditions show."""
    changes = []
    if version_of(record) == 1 and data.intensity.window:
        changes.append(f"intensity window: one for each image -> {data.intensity.window}")
    is_lost = version_of(record) == 1 and not settings.data.seen.held_out
    could_hold_out_guesses = version_of(record) < 4 and data.num_guesses
    if record["holdout"] and record["holdout"]["fraction"] and (is_lost or could_hold_out_guesses):
        changes.append("held-out images: others than it held out")
    return changes


def unrecorded_checkpoints(folder: Path) -> list[str]:
    """Return patterns for the files that a run's checkpoints list. Format 1 kept no other record of its files."""
    patterns = []
    for checkpoint in list_checkpoints(folder):
        with suppress(UserError, KeyError):
            names = [*read_record(checkpoint / files.CHECKPOINT_MANIFEST_FILE)["files"], files.CHECKPOINT_MANIFEST_FILE]
            patterns += [glob.escape(f"{checkpoint.name}/{name}") for name in names]
    return patterns


def run_of(model: ModelSource) -> Path:
    """Return the folder that holds the records of a model's run, if it has any."""
    folder = Path(source_name(model)).expanduser()
    return folder.parent if folder.name.startswith(files.CHECKPOINT_PREFIX) else folder


def seen_photos(model: ModelSource, data: str | None = None) -> SeenPhotos:
    """Return the photos that a model's run has seen, or none if the model has left its run's or its export's folder.

    Earlier releases did not record them. They are then worked out from the run's data, which may have moved to `data`.
    """
    export = find_export(model)
    folder = export or run_of(model)
    path = folder / (files.EXPORT_PHOTOS_FILE if export else files.SEEN_PHOTOS_FILE)
    if is_local_path(str(path)):
        return SeenPhotos.load(path)
    if export:  # an export of format 3 points to its run
        folder /= read_record(folder / files.EXPORT_FILE).get("run_folder", "")
    if not is_local_path(str(folder / files.RUN_FILE)):
        return SeenPhotos()
    record: RunRecord = read_record(folder / files.RUN_FILE)
    holdout = record.get("holdout")
    if not holdout or "data" not in holdout:
        return SeenPhotos()
    for place in dict.fromkeys([holdout["data"], data]):
        if place and (place == data or is_local_path(place)):
            with suppress(UserError):
                if seen := _seen_at(place, folder, record, holdout):
                    return seen
    logger.warning(
        f"An earlier release trained {folder}, and its data has moved or changed, so the photos that it held out are "
        "not known. A score on that data would include training images."
    )
    return SeenPhotos()


def _seen_at(place: str, folder: Path, record: RunRecord, holdout: Holdout) -> SeenPhotos | None:
    """Divide the data at `place` as the run did. Return None if it has another number of training images."""
    keys = read_recipe_file(folder / files.RECIPE_FILE) | {"data": place}
    if "unlabeled_data" in holdout:  # it matters only where it includes the labelled data
        unlabeled = place if holdout["unlabeled_data"] == holdout["data"] else holdout["unlabeled_data"]
        keys["unlabeled_data"] = unlabeled if is_local_path(unlabeled) else None
    recipe = Recipe.of(keys)
    settings = recipe.parse()
    if version_of(record) == 1:
        seen, num_trained = _seen_in_format_1(settings.data, holdout["fraction"], record["eval_split"])
    else:
        loaded = recipe.task.load_data(settings)
        if loaded.num_guesses and holdout["fraction"]:  # those releases held guesses out too
            return None
        seen, num_trained = loaded.seen, loaded.num_trained
    return seen if num_trained == record["conditions"]["training images"] else None


def _seen_in_format_1(options: DataOptions, fraction: float, name: str) -> tuple[SeenPhotos, int | None]:
    """Draw the holdout of format 1, which took files by a hash of their names, and a table's rows at random."""
    splits = find_source(options).splits
    records = cast(Sequence[Record], splits[train_split(splits, options)])
    count = min(max(1, round(fraction * len(records))), len(records) - 1)
    held = subset_indices(len(records), count)
    if isinstance(records, list):
        held = np.argsort([blake2b(ascii(record.name).encode()).digest() for record in records])[:count]
    others = select(records, np.setdiff1d(np.arange(len(records)), held))
    surveyor = Surveyor(options, "photo")
    trained = surveyor(limit(others, options.max_train_samples), "train")
    held_out = surveyor(select(records, held), "the holdout").photo_hashes()
    seen = SeenPhotos(trained=trained.photo_hashes(), held_out=held_out, holdout_fraction=fraction, holdout_name=name)
    return seen, len(trained.photos)
