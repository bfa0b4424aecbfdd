"""`train`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.files import REPORT_FILE, REPORT_FOLDER
from ..core.storage import Json
from ..recipes.recipe import Recipe
from ..recipes.values import coerce
from ..reports.cells import cell_text
from ..reports.notebook import html_table
from ..runs.running import run_recipe
from .in_memory import with_locations


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: It holds the model, and loads with `from_pretrained`.
        results: What `all_results.json` holds. Empty on every process but the main one.
        headline: The figures of `results` that matter most.
    """

    folder: Path
    results: Json
    headline: Json

    @property
    def report(self) -> Path | None:
        """The run's `report.html`, if it has one."""
        path = self.folder / REPORT_FOLDER / REPORT_FILE
        return path if path.exists() else None

    def __repr__(self) -> str:
        figures = (f"{name}={cell_text(value)}" for name, value in self.headline.items())
        return f"Run({', '.join([repr(str(self.folder)), *figures])})"

    def _repr_html_(self) -> str:
        return html_table(("Figure", "Value"), self.headline.items(), str(self.folder))


def train(recipe: str | os.PathLike, **keys: Any) -> Run:
    """Start or resume a run, as `locality train` does. A finished one is only read.

    Args:
        recipe: A shipped recipe's name, such as `segmentation/finetune`, or a YAML file.
        keys: Recipe keys that override it, such as `model`, `data`, `output_dir` or `max_steps`. `model` may also be a
            model, and `data` a `Dataset` or `DatasetDict`. A copy of each is then kept in the Hugging Face cache, so
            that the same call resumes, and the model itself is left as it was.

    Returns:
        The run, with its `folder` and its `results`.
    """
    loaded = Recipe.load(coerce("recipe", recipe, str), with_locations(keys))
    results = run_recipe(loaded) or {}
    shown = (*loaded.task.card.scores, "samples", "min_mad", "mean_entropy", "max_outlier_fraction")
    names = [*(f"eval_{name}" for name in shown), "train_samples_per_second"]
    headline = {name: results[name] for name in names if name in results}
    return Run(Path(loaded["output_dir"]).expanduser(), results, headline)
