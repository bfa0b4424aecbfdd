from collections.abc import Sequence
from pathlib import Path

from transformers import CONFIG_MAPPING

from ..backbones.options import option_types
from ..core.parsing import coerce, keys_of
from ..jobs.convert import convert_and_cure
from ..jobs.cures import OPTION_CLASSES, Cures
from ..jobs.proof import proof_command
from ..models import MODEL_TYPES
from ..reports.scores import readout_table
from .flags import Parser
from .printing import print_table


def run(arguments: Sequence[str]) -> None:
    parser = Parser("convert", "Every config field is also a flag, such as --use_gaussian_bias or --pooling prr.")
    parser.add_argument("source", help="A Hub id or a folder.")
    parser.flag("output_dir", str, "Where the model goes.", required=True)
    for owner in OPTION_CLASSES:
        parser.flags_of(owner)
    parsed, written = parser.parse_with_extras(arguments)
    types = {
        name: kind for model_type in MODEL_TYPES for name, kind in option_types(CONFIG_MAPPING[model_type]).items()
    }
    options = {name: coerce(name, value, types[name]) if name in types else value for name, value in written.items()}
    for owner in OPTION_CLASSES:
        options |= {
            name: vars(parsed)[name] for name, key in keys_of(owner).items() if vars(parsed)[name] != key.default
        }

    cures, folder = Cures(options), Path(parsed.output_dir)
    model = convert_and_cure(parsed.source, cures, folder)
    if cures.register_outcome:
        print(cures.register_outcome)
    if cures.readout_choice:
        print(
            f"Readouts, each scored on {cures.readout_choice.num_images} training images by retrieval from the others:"
        )
        print_table(*readout_table(cures.readout_choice))
        if cures.readout_choice.winner is None:
            print("None wins by more than the noise, so the default stays.")
    print(f"Saved a {type(model).__name__} in {folder}")
    print(f"To compare it with its source on labelled data:\n{proof_command(parsed.source, parsed.output_dir, cures)}")
