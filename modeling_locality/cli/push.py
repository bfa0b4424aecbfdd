from collections.abc import Sequence
from pathlib import Path

from ..hub.push import push_folder
from .flags import Parser


def run(arguments: Sequence[str]) -> None:
    parser = Parser("push")
    parser.add_argument("folder", help="A finished run, one of its checkpoints, or a converted model.")
    parser.add_argument("repo_id", help="USER/NAME on the Hub.")
    parser.flag("private", bool, "Create the repository as private.")
    parser.flag("revision", str, "The branch to push to.")
    parser.flag("license", str, "The licence for the card, such as apache-2.0. None is claimed without it.")
    parsed = parser.parse(arguments)
    options = {name: getattr(parsed, name) for name in ("private", "revision", "license")}
    print(f"Pushed: {push_folder(Path(parsed.folder).expanduser(), parsed.repo_id, **options).commit_url}")
