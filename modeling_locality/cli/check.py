from collections.abc import Sequence
from pathlib import Path

from ..data.checking import check_data, contact_sheet
from ..data.masks import describe_value
from ..data.options import DataOptions, MaskOptions
from ..data.survey import Survey
from ..errors import UserError, some
from .flags import Parser, options_from
from .printing import print_table


def _sizes(survey: Survey) -> str:
    return some([f"{width}x{height} ({count})" for (width, height), count in survey.sizes.most_common()], 3)


def run(arguments: Sequence[str]) -> None:
    parser = Parser("check")
    parser.add_argument("data", help="A Hub id, a folder or a zip.")
    parser.flag("output_dir", str, "Where the sheet of samples goes.", "reports/check")
    parser.flags_of(DataOptions, omit=("data", "check_data", "max_train_samples", "max_eval_samples"))
    parser.flags_of(MaskOptions)
    parsed = parser.parse(arguments)
    check = check_data(options_from(parsed, DataOptions), options_from(parsed, MaskOptions))

    source = check.source
    print(f"Found {source.layout}." + (" Only the start of each stream was read." if parsed.streaming else ""))
    print_table(
        ("Split", "Pairs" if source.has_masks else "Images", "Unusable", "Labelled", "Sizes"),
        (
            (
                name,
                survey.sizes.total(),
                len(survey.faults),
                "no" if name in source.unlabelled else "yes",
                _sizes(survey),
            )
            for name, survey in check.surveys.items()
        ),
    )
    if check.total.pixels:
        print(f"Mask values: {some([describe_value(value) for value in sorted(check.total.pixels)], 40)}")
    if check.shares:
        rows = ((index, name, f"{share:.2%}") for index, (name, share) in enumerate(check.shares.items()))
        print_table(("Id", "Class", "Labelled pixels" if source.has_masks else "Images"), rows)
    if check.eval_name:
        print(f"Training would be scored on: {check.eval_name}")
    for notice in source.notices:
        print(f"Note: {notice}")
    if (sheet := contact_sheet(check, parsed.ignore_exif)) is not None:
        path = Path(parsed.output_dir, "samples.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path, quality=90)
        print(f"Samples: {path}")
    if check.problems:
        raise UserError("\n".join(check.problems))
    print("No problems found.")
