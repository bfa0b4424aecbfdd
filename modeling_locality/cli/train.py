from collections.abc import Sequence
from pathlib import Path

from ..training.allocator import keep_freed_memory
from ..training.recipe_files import shipped_names
from .flags import Parser
from .printing import print_figures

_SHOWN = (
    *("eval_accuracy", "eval_mean_iou", "eval_pixel_accuracy", "eval_knn_accuracy", "eval_samples", "eval_min_mad"),
    *("eval_mean_entropy", "eval_max_outlier_fraction", "train_samples_per_second"),
)


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        "train",
        "Every recipe key is also a flag, such as --data, --model, --output_dir or --num_train_epochs. "
        "docs/reference.md lists them, and most fields of transformers' TrainingArguments work too.",
    )
    recipes = (name for name in shipped_names() if not name.startswith("studies/"))
    parser.add_argument("recipe", help=f"A YAML file, or one of: {', '.join(recipes)}.")
    parsed, overrides = parser.parse_with_extras(arguments)

    from ..training.recipe import Recipe
    from ..training.run import run_recipe

    recipe = Recipe.load(parsed.recipe, overrides)
    keep_freed_memory()
    results = run_recipe(recipe)
    if results is not None:
        print_figures({name: results[name] for name in _SHOWN if name in results})
        print(f"Model: {recipe['output_dir']}")
        if (report := Path(recipe["output_dir"], "report", "report.html")).exists():
            print(f"Report: {report}")
