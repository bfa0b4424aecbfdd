from collections.abc import Sequence

from ..jobs.export import export
from .flags import Parser


def run(arguments: Sequence[str]) -> None:
    parser = Parser("export")
    parser.add_argument("model", help="A Hub id or a folder.")
    parser.flag("output_dir", str, "Where model.onnx and export.json go.", required=True)
    parsed = parser.parse(arguments)
    print(f"Exported: {export(parsed.model, parsed.output_dir)}")
