"""Says how a model was trained, so that a report makes sense without its run's folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .files import CONFIG_FILE, RUN_FILE, RUN_RESULTS_FILE
from .locations import is_local_path
from .run_record import RunRecord
from .storage import read_json, read_record


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a finished run started from, and what it trained on."""

    start: str
    recipe_name: str | None
    recipe: Mapping[str, Any]
    data: str
    steps: int
    used_images: int
    available_images: int

    @classmethod
    def of(cls, folder: Path, results: Mapping[str, Any]) -> Self:
        """Describe the run in `folder`, which ended with these `results`."""
        run: RunRecord = read_record(folder / RUN_FILE)
        start = "scratch"
        if run["recipe"].get("model"):
            start = run["base_model"] or run.get("model_name") or "a local checkpoint"
            source = read_json(folder / CONFIG_FILE).get("base_model_name")
            if source and source != start:
                start += f" (which comes from {source})"
        conditions: dict[str, Any] = run["conditions"]
        used = results["step"] * conditions["total batch size"]
        used = min(used, results.get("train_samples") or used)
        return cls(
            start=start,
            recipe_name=run.get("recipe_name"),
            recipe=run["recipe"],
            data=run["dataset"] or run["data_name"],
            steps=results["step"],
            used_images=used,
            available_images=conditions.get("training images") or used,  # a stream has no length
        )

    @classmethod
    def find(cls, model: str) -> Self | None:
        """Describe a model that is a finished run's folder. Any other model gives None."""
        folder = Path(model).expanduser()
        if not all(is_local_path(str(folder / name)) for name in (RUN_FILE, RUN_RESULTS_FILE, CONFIG_FILE)):
            return None
        return cls.of(folder, read_record(folder / RUN_RESULTS_FILE))

    @property
    def extent(self) -> str:
        """How much it trained, as in `1 step on 4 of the 240 training images`."""
        steps = "1 step" if self.steps == 1 else f"{self.steps:,} steps"
        if self.used_images < self.available_images:
            return f"{steps} on {self.used_images:,} of the {self.available_images:,} training images"
        return f"{steps} on {self.used_images:,} training images"

    def __str__(self) -> str:
        recipe = f" with the recipe {self.recipe_name}" if self.recipe_name else ""
        return f"The model was trained from {self.start}{recipe}, for {self.extent} of {self.data}."
