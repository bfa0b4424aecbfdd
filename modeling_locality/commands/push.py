"""Uploads a model to the Hugging Face Hub."""

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitInfo
from transformers import PreTrainedModel, Trainer

from ..backbones.families.locality import is_ours
from ..core.errors import UserError
from ..tasks.registry import saved_card_section
from ..training.compat import latest_results
from ..training.hub.upload import push_folder, require_our_model
from ..training.publishing import section_for


def push(
    folder: str | os.PathLike | PreTrainedModel | Trainer,
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    license: str | None = None,
) -> CommitInfo | None:
    """Upload a model with a card that names its base model and its methods, as `locality push` does.

    Args:
        folder: A finished run, one of its checkpoints, or any folder that one of our models was saved in. It may also
            be the model itself, or its Trainer, whose card then has CutMix and the last evaluation too.
        repo_id: `USER/NAME` on the Hub.
        private: Create the repository as private.
        revision: The branch to push to.
        license: The licence for the card, such as `apache-2.0`. None is claimed without it.

    Returns:
        The commit. With a Trainer, every process calls this, and only the main one gets the commit.
    """
    upload = partial(push_folder, repo_id=repo_id, private=private, revision=revision, license=license)
    if isinstance(folder, str | os.PathLike):
        path = Path(folder).expanduser()
        require_our_model(path)
        return upload(path, section=saved_card_section(path))
    model = folder.model if isinstance(folder, Trainer) else folder
    if not is_ours(model) or hasattr(model, "peft_config"):
        raise UserError("`push` takes our own models. `convert` any other first, and merge a PEFT model's adapters.")
    with TemporaryDirectory() as saved:
        if not isinstance(folder, Trainer):
            model.save_pretrained(saved)
            return upload(Path(saved), section=saved_card_section(Path(saved)))
        folder.save_model(saved, _internal_call=True)
        if not folder.is_world_process_zero():
            return None
        return upload(Path(saved), section=section_for(folder), results=latest_results(folder.state))
