from collections.abc import Sequence
from pathlib import Path

from ..core.errors import UserError, some
from ..core.files import SAMPLES_FILE
from ..data.decoding.masks import describe_value
from ..data.options import DataOptions, MaskOptions
from ..data.survey import Survey
from ..jobs.check import NOT_FOR_CHECKING, check
from .flags import Parser, flags_for
from .printing import print_table


def _sizes(survey: Survey) -> str:
    return some([f"{width}x{height} ({count})" for (width, height), count in survey.sizes.most_common()], 3)


def run(arguments: Sequence[str]) -> None:
    parser = Parser("check")
    parser.add_argument("data", help="A Hub id, a folder or a zip.")
    parser.flag("output_dir", str, "Where check.json and the sheet of samples go.", "reports/check")
    parser.flags_of(DataOptions, omit=NOT_FOR_CHECKING)
    parser.flags_of(MaskOptions)
    parsed = parser.parse(arguments)
    result = check(output_dir=parsed.output_dir, **flags_for(parsed, DataOptions, MaskOptions))

    found = result.details
    source = found.source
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
            for name, survey in found.surveys.items()
        ),
    )
    if found.total.pixels:
        print(f"Mask values: {some([describe_value(value) for value in sorted(found.total.pixels)], 40)}")
    if found.shares:
        rows = ((index, name, f"{share:.2%}") for index, (name, share) in enumerate(found.shares.items()))
        print_table(("Id", "Class", "Labelled pixels" if source.has_masks else "Images"), rows)
    if found.eval_name:
        print(f"Training would be scored on: {found.eval_name}")
    for notice in source.notices:
        print(f"Note: {notice}")
    if result.samples is not None:
        print(f"Samples: {Path(parsed.output_dir, SAMPLES_FILE)}")
    if found.problems:
        raise UserError("\n".join(found.problems))
    print("No problems found.")
