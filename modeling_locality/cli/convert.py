from collections.abc import Sequence
from pathlib import Path

from transformers import CONFIG_MAPPING

from ..backbones.options import option_types
from ..core.errors import UserError
from ..features.registers import MIN_COSINE
from ..jobs.convert import convert_to_folder
from ..models import MODEL_TYPES
from ..recipes.values import coerce
from .flags import Parser


def run(arguments: Sequence[str]) -> None:
    parser = Parser("convert", "Every config field is also a flag, such as --use_gaussian_bias or --pooling prr.")
    parser.add_argument("source", help="A Hub id or a folder.")
    parser.flag("output_dir", str, "Where the model goes.", required=True)
    parser.flag("test_time_registers", bool, "Remove outlier tokens without training.", False)
    parser.flag("data", str, "Photos to calibrate on and to check with. About 50 do well.")
    parser.flag("min_cosine", float, "How close CLS must stay to the original while calibrating.", MIN_COSINE)
    parser.flag("device", str, "For calibrating. By default the accelerator, if there is one.")
    parsed, written = parser.parse_with_extras(arguments)
    if parsed.test_time_registers != bool(parsed.data):
        raise UserError("`--test_time_registers` and `--data` go together: it calibrates on those photos.")
    types = {
        name: kind for model_type in MODEL_TYPES for name, kind in option_types(CONFIG_MAPPING[model_type]).items()
    }
    options = {name: coerce(name, value, types[name]) if name in types else value for name, value in written.items()}
    folder = Path(parsed.output_dir)
    model, outcome = convert_to_folder(
        parsed.source, folder, options, calibration_data=parsed.data, min_cosine=parsed.min_cosine, device=parsed.device
    )
    if outcome:
        print(outcome)
    print(f"Saved a {type(model).__name__} in {folder}")
