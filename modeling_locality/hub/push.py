"""Uploading a model in one commit. Only listed files go, so nothing stray or private does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import httpx, validate_repo_id
from transformers.dynamic_module_utils import get_relative_import_files

from ..analysis.result import HISTORY_FILE
from ..errors import RunError, UserError, as_user_error
from ..storage import read_json, read_record, read_text
from .card import CARD_FILE, PLOT_FILE, RESULTS_FILE, RUN_FILE, render_card

_MODEL_FILES = ("config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json")
_RUN_FILES = (PLOT_FILE, RESULTS_FILE, HISTORY_FILE)
_STATE_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt")


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise RunError(
            f"Could not push to {repo_id}: {reason}\nCheck the connection and `hf auth login`. The local files are "
            "untouched, and `locality push` sends a finished run."
        ) from error


def model_files(folder: Path) -> list[Path]:
    """Weights, configs, and the code that those configs name."""
    files = [path for pattern in _MODEL_FILES for path in sorted(folder.glob(pattern))]
    if not any(path.suffix == ".safetensors" for path in files) or not (folder / "config.json").exists():
        raise UserError(f"{folder} holds no finished model. Give a finished run's folder or one of its checkpoints.")
    if not read_json(folder / "config.json").get("model_type", "").startswith("locality_"):
        raise UserError(f"{folder} is not a locality model. Run `locality convert` on it first.")
    configs = [read_json(path) for path in files if path.name.endswith("config.json")]
    modules = {folder / f"{target.partition('.')[0]}.py" for c in configs for target in c.get("auto_map", {}).values()}
    with as_user_error(f"The remote code in {folder} is incomplete; load the model and save it again", OSError):
        code = {Path(path) for module in modules for path in (module, *get_relative_import_files(module))}
    return files + sorted(code)


def _remote_card(api: HfApi, repo_id: str, revision: str | None) -> str | None:
    try:
        return read_text(Path(api.hf_hub_download(repo_id, CARD_FILE, revision=revision)))
    except (EntryNotFoundError, RevisionNotFoundError):
        return None


def push_folder(
    folder: Path,
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
    license: str | None = None,
    message: str = "Upload the model",
    results: dict[str, Any] | None = None,
    state_folder: str | None = None,
) -> Any:
    """Upload a finished run, a converted model or a checkpoint, with a card that names the repository.

    Args:
        results: The scores for the card, if not those saved in the folder.
        state_folder: For a checkpoint, also upload it with its optimizer under this name.
    """
    with as_user_error("Invalid repository name"):
        validate_repo_id(repo_id)
    files = model_files(folder)
    state_file = folder / "trainer_state.json"
    state = read_json(state_file) if folder.name.startswith("checkpoint-") and state_file.exists() else None
    home = folder if state is None else folder.parent
    contents: dict[str, Path | bytes] = {path.name: path for path in files}
    contents |= {name: folder / name for name in _RUN_FILES if (folder / name).exists()}
    if (home / RUN_FILE).exists():  # the folder's own recipe.yaml has local paths
        contents["recipe.yaml"] = yaml.safe_dump(read_record(home / RUN_FILE)["recipe"], sort_keys=False).encode()
    if state is not None and state_folder:
        extras = [folder / name for name in _STATE_FILES if (folder / name).exists()]
        contents |= {f"{state_folder}/{path.name}": path for path in (*files, *extras)}
        contents[f"{state_folder}/{state_file.name}"] = json.dumps(state | {"best_model_checkpoint": None}).encode()

    api = HfApi(token=token)
    with hub_errors(repo_id):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision not in (None, "main") and not str(revision).startswith("refs/"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        contents[CARD_FILE] = render_card(
            folder,
            run_folder=home,
            results=results,
            repo_id=repo_id,
            step=state and state["global_step"],
            remote_card=_remote_card(api, repo_id, revision),
            license=license,
        ).encode()
        operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
        return api.create_commit(repo_id, operations, commit_message=message, revision=revision)
