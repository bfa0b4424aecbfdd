"""Uploads a saved model to the Hugging Face Hub."""

import os
from pathlib import Path

from huggingface_hub import CommitInfo

from ..tasks.registry import saved_card_section
from ..training.hub.upload import push_folder, require_our_model


def push(
    folder: str | os.PathLike,
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    license: str | None = None,
) -> CommitInfo:
    """Upload a finished run, one of its checkpoints or a converted model, with its card, as `locality push` does.

    Args:
        folder: Where the model is.
        repo_id: `USER/NAME` on the Hub.
        private: Create the repository as private.
        revision: The branch to push to.
        license: The licence for the card, such as `apache-2.0`. None is claimed without it.
    """
    path = Path(folder).expanduser()
    require_our_model(path)
    return push_folder(path, repo_id, saved_card_section(path), private=private, revision=revision, license=license)
