from collections.abc import Sequence

from ..jobs.push import push
from .flags import Parser


def run(arguments: Sequence[str]) -> None:
    parser = Parser("push")
    parser.add_argument("folder", help="A finished run, one of its checkpoints, or a converted model.")
    parser.add_argument("repo_id", help="USER/NAME on the Hub.")
    parser.flag("private", bool, "Create the repository as private.")
    parser.flag("revision", str, "The branch to push to.")
    parser.flag("license", str, "The licence for the card, such as apache-2.0. None is claimed without it.")
    parsed = parser.parse(arguments)

    commit = push(
        parsed.folder, parsed.repo_id, private=parsed.private, revision=parsed.revision, license=parsed.license
    )
    print(f"Pushed: {commit.commit_url}")
