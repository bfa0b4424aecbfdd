"""The subcommands. Each one parses its flags, calls a job and prints the result. Its docstring is its help text.

Each imports its job only when it runs, so that `--help` and the other subcommands do not pay for that import.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from transformers import CONFIG_MAPPING

from ...core.devices import keep_freed_memory
from ...core.errors import RunError, UserError, some
from ...core.files import FEATURES_FOLDER, PCA_FOLDER, REPORT_FILE, SAMPLES_FILE, SCORES_FILE, SUGGESTED_FILE
from ...core.options import coerce
from ...data.options import DataOptions, MaskOptions, UnlabeledOptions
from ...models import MODEL_TYPES
from ...reports.formatting import cell_text, single_figures
from .. import NOT_FOR_ANALYSING, NOT_FOR_CHECKING, NOT_FOR_PREDICTING, NOT_FOR_SUGGESTING
from ..recipes.files import shipped_names
from .flags import Parser, help_texts

_LOCALITY_KEYS = {
    "use_gaussian_bias BOOL": "Add LocAt's learned Gaussian bias to the attention.",
    "pooling NAME": "`prr` pools with LocAt's PRR. Others are `cls` and `mean`.",
    "num_register_tokens N": "The number of register tokens, which are learned in training.",
}
_COMMON_RECIPE_KEYS = {
    "data": "A Hub id, a folder or a zip.",
    "model": "A checkpoint to start from, such as facebook/dinov2-small.",
    "output_dir": "Where the run goes. By default runs/RECIPE. The same command resumes it.",
    "max_minutes N": "Fit the run into this time.",
    "num_train_epochs N": "The number of passes over the training images.",
    "max_steps N": "Train for this many steps instead.",
    "learning_rate": "The peak learning rate.",
    "per_device_train_batch_size N": "Images per step on each device.",
    **_LOCALITY_KEYS,
    "overwrite BOOL": "Start again in a folder that holds a finished or different run.",
}


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # `Text` keeps rich from reading a name such as "[bold]" as markup.
    columns = [Column(Text(title), overflow="fold") for title in header]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*[Text(cell_text(cell)) for cell in row])
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _train(parser: Parser) -> None:
    """Train a classifier, a segmenter or a DINO backbone from a recipe."""
    parser.epilog = (
        "Every other recipe key is a flag too. docs/reference.md lists them, "
        "and most fields of transformers' TrainingArguments work too."
    )
    recipes = [name for name in shipped_names() if not name.startswith("studies/")]
    parser.add_argument("recipe", help=f"A YAML file, or one of: {', '.join(recipes)}.")
    parser.list_keys("The most used flags, which override the recipe", _COMMON_RECIPE_KEYS)
    data_keys = help_texts(DataOptions) | help_texts(MaskOptions)
    parser.list_keys("How to read the data", {name: text for name, text in data_keys.items() if name != "data"})
    args, overrides = parser.parse(allow_undeclared=True)
    if "recipe" in overrides:
        parser.error("Give the recipe first, without `--recipe`")

    from ..train import train

    keep_freed_memory()
    run = train(args.recipe, **overrides)
    if run.results:
        _print_table(("Figure", "Value"), single_figures(run.headline).items())
        print(f"Model: {run.folder}")
        if run.report:
            print(f"Report: {run.report}")


def _analyze(parser: Parser) -> None:
    """Report where vision transformers look, and their outlier tokens."""
    from ...analysis.findings import early_locality, headline
    from ..analyze import analyze

    parser.add_argument("model", nargs="+", metavar="MODEL", help="A Hub id or a folder. Several share one report.")
    parser.add_flag("output_dir", str, "Where the report goes.", "reports/analysis")
    parser.add_flag("max_images", int, "Use a fixed random subset of this size.")
    parser.add_flag("image_size", int | list[int], "Run at this size, or height and width, instead of the model's own.")
    parser.add_flag("batch_size", int, "Images per forward pass.", 8)
    parser.add_flag("renormalize", bool, "Renormalise attention over the patches.", True)
    parser.add_flag("outlier_ratio", float, "An outlier's norm is over this multiple of its image's median.", 3.0)
    parser.add_flag("outlier_threshold", float, "An absolute norm to use instead.")
    parser.add_flag("probes", bool, "Also test what the outlier tokens hold.", False)
    parser.add_flag(
        "explorer_blocks", list[int], "Blocks, counted from 1, that the report's explorer must include.", ()
    )
    parser.add_flag("device", str, "By default the accelerator, if there is one.")
    parser.add_options(DataOptions, omit=NOT_FOR_ANALYSING)
    args, options = parser.parse()

    results = analyze(**vars(args), **options)
    rows = []
    for result in results:
        for title, text, command in result.verdict:
            print(f"{result.name}: {title}. {text}")
            if command:
                print(f"  {command}")
        if result.probes:
            for note in result.probes["notes"]:
                print(f"{result.name}: {note}")
        rows.append((result.name, *headline(result).values()))
    if len(results) > 1:
        print(early_locality(results))
    _print_table(("Model", *headline(results[0])), rows)
    print(f"Report: {Path(args.output_dir, REPORT_FILE)}")


def _features(parser: Parser) -> None:
    """Write each photo's patch features, and their PCA pictures."""
    from ...analysis.features.frames import FeatureOptions
    from ..features import features_to_folder

    parser.add_argument("model", help="A Hub id or a folder.")
    parser.add_argument("images", nargs="+", help="Photos, folders, zips or Hub ids.")
    parser.add_flag("output_dir", str, "Where the features and the pictures go.", required=True)
    parser.add_flag("mask_background", bool, "Black out the background in the PCA pictures.", False)
    parser.add_options(FeatureOptions)
    parser.add_options(DataOptions, omit=NOT_FOR_PREDICTING)
    args, options = parser.parse()

    folder = features_to_folder(**vars(args), **options)
    print(f"Features: {folder / FEATURES_FOLDER}\nPictures: {folder / PCA_FOLDER}")


def _convert(parser: Parser) -> None:
    """Import a checkpoint, and add the Gaussian bias, PRR or registers."""
    from ...backbones.options import option_types
    from ...reports.scores import readout_table
    from ..convert import ConversionPlan, ConvertOptions, comparison_command, run_conversion

    parser.epilog = "Every other config field is a flag too, such as --gaussian_bias_blocks or --image_size."
    parser.add_argument("source", help="A Hub id or a folder.")
    parser.list_keys("What to add to the model", _LOCALITY_KEYS)
    parser.add_options(ConvertOptions)
    parser.add_flag("id2label", list[str] | None, "The names of the classes, in the order of their ids.")
    parser.add_flag("output_dir", str, "Where the model goes.", required=True)
    parser.add_options(DataOptions)
    parser.add_options(MaskOptions)
    args, options = parser.parse(allow_undeclared=True)
    options["id2label"] = args.id2label
    config_types: dict[str, object] = {}
    for model_type in MODEL_TYPES:
        config_types |= option_types(CONFIG_MAPPING[model_type])
    for name in options.keys() & config_types:
        options[name] = coerce(name, options[name], config_types[name])

    plan = ConversionPlan.parse(options)
    model, register_outcome, choice = run_conversion(args.source, plan, args.output_dir)
    if register_outcome:
        print(register_outcome)
    if choice:
        print(f"Readouts, each scored on {choice.num_images} training images by retrieval from the others:")
        _print_table(*readout_table(choice))
        if choice.winner == choice.candidates[0].readout:
            print("No candidate wins by more than the noise, so the model's readout is unchanged.")
    print(f"Saved a {type(model).__name__} in {Path(args.output_dir)}")
    print(f"To compare it with its source on labelled data:\n{comparison_command(args.source, args.output_dir, plan)}")


def _evaluate(parser: Parser) -> None:
    """Score a model, or its frozen features."""
    from ...analysis.protocols.options import EvaluationOptions
    from ..evaluate import PROTOCOLS, evaluate, report_path

    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub id, folder or export. Several are compared.")
    parser.add_flag("protocol", str, f"One of {', '.join(PROTOCOLS)}. By default, the model's own accuracy or mIoU.")
    parser.add_flag("output_dir", str, f"Where {SCORES_FILE} and the report go. Without it, nothing is written.")
    parser.add_options(EvaluationOptions)
    parser.add_options(DataOptions, required=["data"])
    parser.add_options(MaskOptions)
    args, options = parser.parse()

    is_comparison = len(args.models) > 1
    model = args.models if is_comparison else args.models[0]
    scores = evaluate(model, protocol=args.protocol, output_dir=args.output_dir, **options)
    for header, rows in scores.tables():
        _print_table(header, rows)
    if args.output_dir:
        print(f"Results: {Path(args.output_dir, SCORES_FILE)}")
        if is_comparison or not args.protocol:
            print(f"Report: {report_path(Path(args.output_dir).expanduser())}")


def _suggest(parser: Parser) -> None:
    """Choose the photos to label next."""
    from ..suggest import SuggestOptions, suggest

    parser.add_argument("model", help="A Hub id or a folder, such as facebook/dinov2-small.")
    parser.add_argument("images", nargs="+", help="Photos, folders, zips or Hub ids.")
    parser.add_flag("count", int, "How many photos to choose.", 10)
    parser.add_flag("data", str, "What is labelled so far. Those photos are skipped, and others are covered.")
    parser.add_flag("output_dir", str, f"Where {SUGGESTED_FILE} and a sheet of the photos go.", "reports/suggest")
    parser.add_options(SuggestOptions)
    parser.add_options(DataOptions, omit=NOT_FOR_SUGGESTING)
    args, options = parser.parse()

    _print_table(("Rank", "Photo"), list(enumerate(suggest(**vars(args), **options), 1)))
    print(f"Suggestions: {Path(args.output_dir, SUGGESTED_FILE)}")


def _predict(parser: Parser) -> None:
    """Write labels or masks for photos."""
    from ...tasks.task import PredictionOptions
    from ..predict import predict

    parser.add_argument("model", help="A classifier or a segmenter: a Hub id, a folder or an export.")
    parser.add_argument("images", nargs="+", help="Photos, folders, zips or Hub ids.")
    parser.add_flag("output_dir", str, "Where the predictions go.", required=True)
    parser.add_options(PredictionOptions)
    parser.add_options(DataOptions, omit=NOT_FOR_PREDICTING)
    args, options = parser.parse()
    print(f"Predictions: {predict(args.model, args.images, **options).save(args.output_dir)}")


def _export(parser: Parser) -> None:
    """Write a model as ONNX, for any batch and image size."""
    from ..export import export

    parser.add_argument("model", help="A Hub id or a folder.")
    parser.add_flag("output_dir", str, "Where model.onnx and export.json go.", required=True)
    parser.add_flag("quantize", str, "int8 cuts the file to about a third, and is faster on most processors.")
    parser.add_flag("merge_tokens", float, "Merge this share of a segmenter's patch tokens, as predict does.", 0.0)
    parser.add_flag("data", str, "Score and time the graph on this data, before and after quantising.")
    parser.add_options(DataOptions, omit=["data"])
    parser.add_options(MaskOptions)
    args, options = parser.parse()
    print(f"Exported: {export(**vars(args), **options)}")


def _check(parser: Parser) -> None:
    """Say what a data set holds, and what would go wrong."""
    from ...data.records import RecordStream
    from ...transforms.masks import describe_value
    from ..check import check

    parser.add_argument("data", help="A Hub id, a folder or a zip.")
    parser.add_flag("output_dir", str, "Where check.json and the sheet of samples go.", "reports/check")
    parser.add_options(DataOptions, omit=("data", *NOT_FOR_CHECKING))
    parser.add_options(MaskOptions)
    parser.add_options(UnlabeledOptions)
    args, options = parser.parse()

    result = check(args.data, output_dir=args.output_dir, **options)
    found = result.details
    source = found.source
    print(f"Found {source.layout}.")
    if any(isinstance(split, RecordStream) for split in source.splits.values()):
        print("Only the start of each stream was read.")
    splits = []
    for name, survey in found.surveys.items():
        sizes = [f"{width}x{height} ({count})" for (width, height), count in survey.sizes.most_common()]
        is_labelled = "no" if name in source.unlabelled else "yes"
        splits.append((name, survey.sizes.total(), len(survey.faults), is_labelled, some(sizes, 3)))
    _print_table(("Split", "Pairs" if source.has_masks else "Images", "Unusable", "Labelled", "Sizes"), splits)
    if found.total.pixels:
        print(f"Mask values: {some([describe_value(value) for value in sorted(found.total.pixels)], 40)}")
    if found.shares:
        classes = [(index, name, f"{share:.2%}") for index, (name, share) in enumerate(found.shares.items())]
        _print_table(("Id", "Class", "Labelled pixels" if source.has_masks else "Images"), classes)
    if found.eval_name:
        print(f"Training would be scored on: {found.eval_name}")
    for notice in source.notices:
        print(f"Note: {notice}")
    if result.samples is not None:
        print(f"Samples: {Path(args.output_dir, SAMPLES_FILE)}")
    if found.problems:
        raise UserError("\n".join(found.problems))
    print("No problems found.")


def _study(parser: Parser) -> None:
    """Train several conditions with several seeds, and tabulate the results."""
    parser.epilog = "Every recipe key is also a flag, and overrides the base recipe. --seeds replaces the seeds."
    studies = [name for name in shipped_names() if name.startswith("studies/")]
    parser.add_argument("study", help=f"A YAML file, or one of: {', '.join(studies)}.")
    parser.add_flag("output_dir", str, "Where the runs and the tables go. By default runs/STUDY.")
    parser.add_flag("shard", str, "Train only part I of N, counted from 0, such as 0/2.", "0/1")
    parser.add_flag("parallel", int, "Runs to train at once, each in its own process.", 1)
    parser.add_flag("pause_after_minutes", float, "Save and stop after this time. The same command continues.")
    parser.add_flag("report_only", bool, "Only rebuild the tables and the report from the result files.", False)
    args, overrides = parser.parse(allow_undeclared=True)

    from ..study import study

    keep_freed_memory()
    name = vars(args).pop("study")
    result = study(name, **vars(args), **overrides)
    for table in (*result.tables, result.differences):
        if table:
            _print_table(table[0], table[1:])
    if result.report:
        print(f"Report: {result.report}")
    if result.failures:
        failures = "\n".join(result.failures)
        raise RunError(f"{len(result.failures)} runs failed; the same command tries them again.\n{failures}")
    if result.num_unfinished:
        print(f"Paused, with {result.num_unfinished} of the runs unfinished. The same command continues.")


def _push(parser: Parser) -> None:
    """Upload a finished run with its card."""
    from ..push import push

    parser.add_argument("folder", help="A finished run, one of its checkpoints, or a converted model.")
    parser.add_argument("repo_id", help="USER/NAME on the Hub.")
    parser.add_flag("private", bool, "Create the repository as private.")
    parser.add_flag("revision", str, "The branch to push to.")
    parser.add_flag("license", str, "The licence for the card, such as apache-2.0. None is claimed without it.")
    args, _ = parser.parse()
    if commit := push(**vars(args)):
        print(f"Pushed: {commit.commit_url}")


_ALL = (_train, _analyze, _features, _convert, _evaluate, _suggest, _predict, _export, _check, _study, _push)
COMMANDS: dict[str, Callable[[Parser], None]] = {command.__name__.removeprefix("_"): command for command in _ALL}
