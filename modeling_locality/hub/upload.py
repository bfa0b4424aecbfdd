"""Uploading a model in one commit. Only listed files go, so nothing stray or private does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, get_session, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, validate_repo_id
from transformers.dynamic_module_utils import get_relative_import_files

from ..core.errors import RunError, UserError, blaming_input, suggest
from ..core.files import (
    CARD_FILE,
    CARD_PLOT_FILE,
    CHECKPOINT_PREFIX,
    CONFIG_FILE,
    HISTORY_FILE,
    OPTIMIZER_FILES,
    PROCESSOR_FILE,
    RECIPE_FILE,
    RUN_FILE,
    RUN_RESULTS_FILE,
    TRAINER_STATE_FILE,
    WEIGHTS_PATTERNS,
)
from ..core.storage import Json, read_json, read_record
from ..models import MODEL_TYPES
from ..reports.card import CardSection, render_card
from .retrying import MAX_WAIT_SECONDS, retried

_MODEL_FILES = (CONFIG_FILE, PROCESSOR_FILE, *WEIGHTS_PATTERNS)
_RUN_FILES = (CARD_PLOT_FILE, RUN_RESULTS_FILE, HISTORY_FILE)


_IDS = """
afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0
cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0
cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research intel-research isc lgpl
lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by
ofl-1.1 openmdw-1.0 openrail openrail++ osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
"""
LICENSES = _IDS.split()


def require_license(name: str) -> None:
    if name not in LICENSES:
        raise UserError(
            f"`license` must be one of the Hub's ids, such as apache-2.0, mit or other; got {name!r}."
            f"{suggest(name, LICENSES)} For an id that is newer than this release, write it into the card's metadata."
        )


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx.HTTPError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise RunError(
            f"Could not push to {repo_id}: {reason}\nCheck the connection and `hf auth login`. The local files are "
            "untouched, and `locality push` sends a finished run."
        ) from error


def open_repo(repo_id: str, private: bool | None, token: str | None, patience: float = MAX_WAIT_SECONDS) -> str:
    """Create the repository if need be, and return its full name. Refuse a public one where `private` is asked for."""
    with blaming_input("Invalid repository name", HFValidationError):
        validate_repo_id(repo_id)
    api = HfApi(token=token)
    with hub_errors(repo_id):
        name = retried(lambda: api.create_repo(repo_id, private=private, exist_ok=True), patience).repo_id
        if private and not retried(lambda: api.model_info(name), patience).private:
            raise UserError(
                f"{name} exists and is public, so nothing was uploaded. Make it private in its settings on the Hub, "
                "or choose another name."
            )
    return name


def require_our_model(folder: Path) -> None:
    if not any(folder.glob(WEIGHTS_PATTERNS[0])) or not (folder / CONFIG_FILE).exists():
        raise UserError(f"{folder} holds no finished model. Give a finished run's folder or one of its checkpoints.")
    if read_json(folder / CONFIG_FILE).get("model_type") not in MODEL_TYPES:
        raise UserError(f"{folder} is not a locality model. Run `locality convert` on it first.")


def model_files(folder: Path) -> list[Path]:
    """List the weights, the configs, and the code that those configs name."""
    require_our_model(folder)
    files = [path for pattern in _MODEL_FILES for path in sorted(folder.glob(pattern))]
    configs = [read_json(path) for path in files if path.name in (CONFIG_FILE, PROCESSOR_FILE)]
    classes = [target for config in configs for target in config.get("auto_map", {}).values()]
    modules = {folder / f"{target.partition('.')[0]}.py" for target in classes}
    with blaming_input(f"The remote code in {folder} is incomplete; load the model and save it again", OSError):
        code = {Path(path) for module in modules for path in (module, *get_relative_import_files(module))}
    return files + sorted(code)


def _remote_card(repo_id: str, revision: str | None, token: str | None) -> str | None:
    """Fetch the Hub's card. `hf_hub_download` would answer an outage with an older copy, or with none."""
    url = hf_hub_url(repo_id, CARD_FILE, revision=revision)
    response = get_session().get(url, headers=build_hf_headers(token=token), follow_redirects=True)
    if response.status_code == 404:
        return None
    hf_raise_for_status(response)
    return response.text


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
    results: Json | None = None,
    state_folder: str | None = None,
    patience: float = MAX_WAIT_SECONDS,
) -> CommitInfo:
    """Upload a finished run, a converted model or a checkpoint, with a card that names the repository.

    Args:
        results: The scores for the card, if not those saved in the folder.
        state_folder: For a checkpoint, also upload it with its optimizer under this name.
        patience: How many seconds to wait for a Hub that is busy.
    """
    if license:
        require_license(license)
    files = model_files(folder)
    state_file = folder / TRAINER_STATE_FILE
    state = read_json(state_file) if folder.name.startswith(CHECKPOINT_PREFIX) and state_file.exists() else None
    home = folder if state is None else folder.parent
    contents: dict[str, Path | bytes] = {path.name: path for path in files}
    contents |= {name: folder / name for name in _RUN_FILES if (folder / name).exists()}
    if (home / RUN_FILE).exists():  # the folder's own recipe.yaml has local paths
        contents[RECIPE_FILE] = yaml.safe_dump(read_record(home / RUN_FILE)["recipe"], sort_keys=False).encode()
    if state is not None and state_folder:
        extras = [folder / name for name in OPTIMIZER_FILES if (folder / name).exists()]
        contents |= {f"{state_folder}/{path.name}": path for path in (*files, *extras)}
        contents[f"{state_folder}/{state_file.name}"] = json.dumps(state | {"best_model_checkpoint": None}).encode()

    api = HfApi(token=token)
    repo_id = open_repo(repo_id, private, token, patience)

    def commit() -> CommitInfo:
        if revision not in (None, "main") and not str(revision).startswith("refs/"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        card = render_card(
            folder,
            section,
            run_folder=home,
            results=results,
            repo_id=repo_id,
            step=state and state["global_step"],
            remote_card=_remote_card(repo_id, revision, token) or "",
            license=license,
        )
        uploaded = contents | {CARD_FILE: card.encode()}
        operations = [CommitOperationAdd(name, content) for name, content in uploaded.items()]
        # The client raises a ValueError when the Hub refuses the card's metadata.
        with blaming_input("The Hub refused the commit", ValueError):
            return api.create_commit(repo_id, operations, commit_message=message, revision=revision)

    with hub_errors(repo_id):
        return retried(commit, patience)
