from collections.abc import Sequence

from ..core.devices import keep_freed_memory
from ..recipes.files import shipped_names
from .flags import Parser
from .printing import print_figures


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        "train",
        "Every recipe key is also a flag, such as --data, --model, --output_dir or --num_train_epochs. "
        "docs/reference.md lists them, and most fields of transformers' TrainingArguments work too.",
    )
    recipes = (name for name in shipped_names() if not name.startswith("studies/"))
    parser.add_argument("recipe", help=f"A YAML file, or one of: {', '.join(recipes)}.")
    parsed, overrides = parser.parse_with_extras(arguments)

    if "recipe" in overrides:
        parser.error("Give the recipe first, without `--recipe`")

    from ..jobs.train import train  # the Trainer is slow to import, and `--help` does without it

    keep_freed_memory()
    finished = train(parsed.recipe, **overrides)
    if finished.results:
        print_figures(finished.headline)
        print(f"Model: {finished.folder}")
        if finished.report:
            print(f"Report: {finished.report}")
