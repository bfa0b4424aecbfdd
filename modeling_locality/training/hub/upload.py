"""Uploads a model to the Hub in one commit. Only known files are sent, so stray or private ones stay local."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCard, ModelCardData, get_session, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.trainer import TRAINING_ARGS_NAME

from ...core import files
from ...core.errors import UserError, blaming_input
from ...core.storage import read_json, read_record, record_text
from ...models import MODEL_TYPES
from ...reports.card import CardSection, render_card
from .retrying import MAX_WAIT_SECONDS, hub_errors, retried

Upload = dict[str, Path | bytes]  # each file's content, by its path in the repository


def require_license(name: str) -> None:
    """Ask the Hub whether it takes this licence id, so that a wrong one is found before a run and not after it."""

    def validate() -> None:
        with hub_errors("the Hub"):
            ModelCard(f"---\n{ModelCardData(license=name).to_yaml()}\n---\n").validate()

    retried(validate, MAX_WAIT_SECONDS)


def require_our_model(folder: Path) -> None:
    if not any(folder.glob(files.WEIGHTS_PATTERNS[0])) or not (folder / files.CONFIG_FILE).exists():
        raise UserError(f"{folder} holds no finished model. Give a finished run's folder or one of its checkpoints.")
    if read_json(folder / files.CONFIG_FILE).get("model_type") not in MODEL_TYPES:
        raise UserError(f"{folder} is not a locality model. Run `locality convert` on it first.")


def open_repo(
    repo_id: str, private: bool | None, token: str | None, revision: str | None, patience: float = MAX_WAIT_SECONDS
) -> str:
    """Create a repository and a branch unless they exist, and return its name. With `private`, refuse a public one."""
    with blaming_input("Invalid repository name", HFValidationError):
        validate_repo_id(repo_id)
    api = HfApi(token=token)

    def create() -> str:
        with hub_errors(repo_id):
            name = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            is_exposed = private and not api.model_info(name).private
            if not is_exposed and revision and revision != "main" and not revision.startswith("refs/"):
                api.create_branch(name, branch=revision, exist_ok=True)
        if is_exposed:
            raise UserError(
                f"{name} exists and is public, so nothing was uploaded. Make it private in its settings on the Hub, "
                "or choose another name."
            )
        return name

    return retried(create, patience)


def _model_files(folder: Path) -> Upload:
    """Return the weights, the configs, the results, and the code that the configs name with all that it imports."""
    require_our_model(folder)
    configs = (files.CONFIG_FILE, files.PROCESSOR_FILE)
    results = (files.CARD_PLOT_FILE, files.RUN_RESULTS_FILE, files.HISTORY_FILE)
    paths: list[Path] = []
    for pattern in (*configs, *files.WEIGHTS_PATTERNS, *results):
        paths += folder.glob(pattern)
    for config in [read_json(path) for path in paths if path.name in configs]:
        for class_path in config.get("auto_map", {}).values():
            module = folder / f"{class_path.partition('.')[0]}.py"
            with blaming_input(f"The remote code in {folder} is incomplete; load the model and save it again", OSError):
                paths += [module, *map(Path, get_relative_import_files(module))]
    return {path.name: path for path in sorted(paths)}


def _resumable_files(checkpoint: Path) -> Upload:
    """Return every file that the Trainer saved in a checkpoint, without local paths and with a manifest to match."""
    sizes = read_record(checkpoint / files.CHECKPOINT_MANIFEST_FILE)["files"]
    sizes.pop(TRAINING_ARGS_NAME, None)  # this pickle holds local paths and the token, and resuming does not read it
    upload: Upload = {name: checkpoint / name for name in sizes}
    state = json.dumps(read_json(checkpoint / files.TRAINER_STATE_FILE) | {"best_model_checkpoint": None}).encode()
    sizes[files.TRAINER_STATE_FILE] = len(state)
    upload[files.TRAINER_STATE_FILE] = state
    upload[files.CHECKPOINT_MANIFEST_FILE] = record_text({"files": sizes}).encode()
    return upload


def _remote_card(repo_id: str, revision: str | None, token: str | None) -> str:
    """Fetch the Hub's card, if there is one. During an outage, `hf_hub_download` would return a stale copy or none."""
    url = hf_hub_url(repo_id, files.CARD_FILE, revision=revision)
    response = get_session().get(url, headers=build_hf_headers(token=token), follow_redirects=True)
    if response.status_code == 404:
        return ""
    hf_raise_for_status(response)
    return response.text


def _send_large_files(api: HfApi, repo_id: str, operations: list[CommitOperationAdd], revision: str | None) -> None:
    """Upload the weights ahead of the commit. The client and Xet retry this themselves."""
    with hub_errors(repo_id):
        try:
            api.preupload_lfs_files(repo_id, operations, revision=revision)
        except ConnectionError:
            # Xet reports a refusal, such as a full quota, without the Hub's reason. Asking again shows the reason.
            url = f"{api.endpoint}/api/models/{repo_id}/xet-write-token/{quote(revision or 'main', safe='')}"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers(token=api.token)))
            raise


def push_folder(
    folder: Path,
    repo_id: str,
    section: CardSection,
    *,
    private: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
    license: str | None = None,
    message: str = "Upload the model",
    results: Mapping[str, Any] | None = None,
    state_folder: str | None = None,
    patience: float = MAX_WAIT_SECONDS,
) -> CommitInfo:
    """Upload a finished run, a converted model or a checkpoint with its card. Raise only `UserError` or `RunError`.

    Args:
        results: The scores for the card. By default, those saved in the folder.
        state_folder: For a checkpoint, the folder of the repository that gets everything needed to resume from it.
        patience: How many seconds to wait for a Hub that is busy.
    """
    if license:
        require_license(license)
    upload = _model_files(folder)
    run_folder = folder
    step = None
    if folder.name.startswith(files.CHECKPOINT_PREFIX) and (folder / files.TRAINER_STATE_FILE).exists():
        run_folder = folder.parent
        step = read_json(folder / files.TRAINER_STATE_FILE)["global_step"]
        if state_folder:
            upload |= {f"{state_folder}/{name}": content for name, content in _resumable_files(folder).items()}
    if (run_folder / files.RUN_FILE).exists():  # it has the recipe without the local paths that recipe.yaml has
        recipe = read_record(run_folder / files.RUN_FILE)["recipe"]
        upload[files.RECIPE_FILE] = yaml.safe_dump(recipe, sort_keys=False).encode()
    api = HfApi(token=token)
    repo_id = open_repo(repo_id, private, token, revision, patience)
    operations = [CommitOperationAdd(name, content) for name, content in upload.items()]
    _send_large_files(api, repo_id, operations, revision)

    def commit() -> CommitInfo:
        with hub_errors(repo_id):
            remote_card = _remote_card(repo_id, revision, token)  # at each attempt, so no edit on the Hub is lost
        details: dict[str, Any] = {"run_folder": run_folder, "results": results, "step": step}
        details["metadata"] = {"license": license} if license else None
        text = render_card(folder, section, repo_id=repo_id, remote_card=remote_card, **details)
        card = CommitOperationAdd(files.CARD_FILE, text.encode())
        with hub_errors(repo_id):
            return api.create_commit(repo_id, [*operations, card], commit_message=message, revision=revision)

    return retried(commit, patience)
