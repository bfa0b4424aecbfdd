"""Writes the model card from `model_cards/template.md`."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData

from ..core.files import CARD_FILE, CARD_PLOT_FILE, CONFIG_FILE, RUN_FILE, RUN_RESULTS_FILE, TRAINER_STATE_FILE
from ..core.locations import shipped
from ..core.output_folder import OutputFolder
from ..core.run_record import RunRecord
from ..core.storage import read_json, read_record, read_text, write_text
from ..metrics.locality_accumulator import LOCALITY_TITLES
from ..metrics.review import NO_SCORE, SCORE_TITLES, Curves
from ..models import MIN_TRANSFORMERS
from .card_edits import BEGIN, END, merge_edits, pushed_comment, read_edits, run_metadata_comment, without_generated
from .formatting import fenced_yaml, markdown_text

logger = logging.getLogger(__name__)

_SIZE_OPTIONS = ("num_hidden_layers", "hidden_size", "image_size", "patch_size")
_METHOD_OPTIONS = ("use_gaussian_bias", "gaussian_bias_gate", "pooling", "num_register_tokens")
_OTHER_OPTIONS = ("position_embedding_type", "num_jumbo_tokens", "window_size", "readout_blocks", "readout_smoothing")
_RUN_KEYS = ("base_model", "datasets", "license")
_GENERATED_KEYS = ("library_name", "pipeline_tag", "model-index")


class Citation(NamedTuple):
    method: str
    title: str
    arxiv: str


CUTMIX = Citation(
    "CutMix and locality",
    "Inducing Spatial Locality in Vision Transformers through the Training Protocol",
    "2605.16390",
)


@dataclass(kw_only=True, frozen=True)
class CardSection:
    """What a card says about a model's task."""

    pipeline_tag: str
    purpose: str  # the end of the sentence "A vision transformer ..."
    scores: Mapping[str, str]  # the scores to show, with their titles; the first is the one that ranks models
    options: tuple[str, ...] = ()  # the config fields to list besides the encoder's
    has_classes: bool = True
    methods: tuple[Citation, ...] = ()  # the training methods, where there is no recipe to read them from
    # Takes a run's recipe, and returns the papers of the training methods that it used.
    citations: Callable[[dict[str, Any]], list[Citation]] = lambda recipe: []


def plain_section(auto_class: str) -> CardSection:
    """Describe a model whose task is not known, by the pipeline of transformers that takes it."""
    from transformers.pipelines import SUPPORTED_TASKS

    tag = "image-feature-extraction"
    for name, pipeline in SUPPORTED_TASKS.items():
        if name.startswith("image-") and any(model.__name__ == auto_class for model in pipeline["pt"]):
            tag = name
            break
    purpose = f"for {tag.replace('-', ' ')}"
    return CardSection(pipeline_tag=tag, purpose=purpose, scores=SCORE_TITLES, has_classes="For" in auto_class)


def _model_citations(config: Mapping[str, Any]) -> list[Citation]:
    citations = []
    if config.get("use_gaussian_bias"):
        citations.append(Citation("Gaussian attention bias", "Locality-Attending Vision Transformer", "2603.04892"))
    if config.get("pooling") == "prr":
        citations.append(Citation("PRR pooling", "Locality-Attending Vision Transformer", "2603.04892"))
    test_time_registers = config.get("num_test_time_registers", 1) if config.get("register_neurons") else 0
    if config.get("num_register_tokens", 0) > test_time_registers:
        citations.append(Citation("Registers", "Vision Transformers Need Registers", "2309.16588"))
    if config.get("register_neurons"):
        title = "Vision Transformers Don't Need Trained Registers"
        citations.append(Citation("Test-time registers", title, "2506.08010"))
    if config.get("position_embedding_type") == "rope":
        citations.append(Citation("Mixed RoPE", "Rotary Position Embedding for Vision Transformer", "2403.13298"))
    if config.get("num_jumbo_tokens"):
        citations.append(Citation("Jumbo token", "arXiv 2502.15021", "2502.15021"))
    if "window_size" in config:
        citations.append(Citation("Shifted windows", "Swin Transformer", "2103.14030"))
    return citations


def _metadata(section: CardSection, run: RunRecord, results: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the YAML header that the Hub reads."""
    dataset_id = run["dataset"] or "imagefolder"
    dataset_name = run["dataset"] or run["data_name"]
    evaluations = []
    for key, title in section.scores.items():
        score = results.get(f"eval_{key}")
        if score is not None:
            evaluation = EvalResult(section.pipeline_tag, dataset_id, dataset_name, key, score, metric_name=title)
            evaluation.dataset_split = run["eval_split"]
            evaluations.append(evaluation)
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=section.pipeline_tag,
        license=run["license"],
        base_model=run["base_model"],
        datasets=[run["dataset"]] if run["dataset"] else None,
        tags=["vision", "modeling-locality"],
        model_name=name if evaluations else None,
        eval_results=evaluations or None,
    ).to_dict()


def _body(folder: Path, section: CardSection, run: RunRecord, results: Mapping[str, Any], **variables: object) -> str:
    config = read_json(folder / CONFIG_FILE)
    titles = {f"eval_{key}": title for key, title in {**section.scores, **LOCALITY_TITLES}.items()}
    citations = [*_model_citations(config), *section.methods]
    if run["recipe"] is not None:
        citations += section.citations(run["recipe"])
    holdout = run.get("holdout")
    log_history = _read_if_exists(folder / TRAINER_STATE_FILE).get("log_history", [])
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    environment.filters.update(text=markdown_text, fenced_yaml=fenced_yaml)
    body = environment.from_string(read_text(shipped("model_cards") / "template.md")).render(
        variables,
        config=config,
        section=section,
        run=run,
        results=results,
        scores={title: results[key] for key, title in titles.items() if results.get(key) is not None},
        no_score=NO_SCORE if holdout and holdout["fraction"] == 0 else None,
        progress_samples=Curves.of(log_history, "loss").samples,
        has_plot=(folder / CARD_PLOT_FILE).exists(),
        options=_SIZE_OPTIONS + _METHOD_OPTIONS + _OTHER_OPTIONS + section.options,
        classes=sorted((int(index), name) for index, name in (config.get("id2label") or {}).items()),
        citations=citations,
        min_transformers=MIN_TRANSFORMERS,
    )
    return body.replace(END, "").strip()


def _read_if_exists(path: Path) -> Any:
    return read_record(path) if path.exists() else {}


def render_card(
    folder: Path,
    section: CardSection,
    *,
    run_folder: Path | None = None,
    results: Mapping[str, Any] | None = None,
    repo_id: str | None = None,
    step: int | None = None,
    remote_card: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    base_model: str | None = None,
) -> str:
    """Return the card of the model in `folder`, with the user's text and metadata from the local and the Hub's card.

    `metadata` counts as the user's, and wins over theirs.
    """
    run_folder = run_folder or folder
    local = read_edits(read_text(run_folder / CARD_FILE) if (run_folder / CARD_FILE).exists() else "")
    remote = read_edits(remote_card or "")
    given = metadata or {}
    # A model that was converted, or trained in Python, has no run and gets these values.
    unknown = {"recipe": None, "dataset": None, "data_name": "a local data set", "eval_split": None, "license": None}
    source = read_json(folder / CONFIG_FILE).get("base_model_name")
    base = {"base_model": given.get("base_model") or base_model or local.metadata.get("base_model") or source}
    run: RunRecord = unknown | base | _read_if_exists(run_folder / RUN_FILE)
    if results is None:
        results = _read_if_exists(folder / RUN_RESULTS_FILE)
    name = (repo_id or run_folder.resolve().name).rpartition("/")[2]
    generated = _metadata(section, run, results, name)
    body = _body(folder, section, run, results, name=name, location=repo_id or ".", step=step)
    if run["recipe"] is not None:
        body = run_metadata_comment({key: value for key, value in generated.items() if key in _RUN_KEYS}) + body

    merged = {key: value for key, value in (remote.metadata | local.metadata).items() if key not in _GENERATED_KEYS}
    merged |= {**generated, **given}
    tags = []
    for each in (generated, given, local.metadata, remote.metadata):
        own = each.get("tags") or []
        tags += own if isinstance(own, list) else [own]
    merged["tags"] = list(dict.fromkeys(tags))
    header = f"---\n{yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)}---"
    local = without_generated(local, body)
    before, after = merge_edits(local, without_generated(remote, body))
    if remote_card is not None:
        body = pushed_comment(local) + body
    return "\n\n".join(filter(None, [header, *before, BEGIN, body, END, *after])) + "\n"


def write_card(folder: Path, section: CardSection, **details: Any) -> None:
    """Write the card into `folder`. `details` are those of `render_card`."""
    write_text(folder / CARD_FILE, render_card(folder, section, **details))


def stage_card(output: OutputFolder, stage: Path, section: CardSection, **details: Any) -> None:
    """Write the card of the model in `stage`, a staging folder for `output`, unless `output` has a user's README."""
    readme = output.path / CARD_FILE
    if os.path.lexists(readme):
        if readme.is_symlink() or not readme.is_file() or BEGIN.encode() not in readme.read_bytes():
            logger.warning(f"{readme} is left as it is. `locality push` adds its text to the model's card.")
            return
        output.adopt(CARD_FILE)
    write_card(stage, section, run_folder=output.path, **details)
