"""The model card."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData

from ..core.files import CARD_FILE, CARD_PLOT_FILE, CONFIG_FILE, RUN_FILE, RUN_RESULTS_FILE
from ..core.output_folder import OutputFolder
from ..core.resources import shipped
from ..core.storage import Json, read_json, read_record, read_text, write_text
from ..metrics.locality_accumulator import LOCALITY_TITLES
from ..metrics.review import SCORE_TITLES
from ..models.requirements import MIN_TRANSFORMERS
from .card_edits import BEGIN, END, claims_note, merge_edits, pushed_note, read_edits, without_generated
from .citations import Citation, model_citations
from .formatting import fenced_yaml, markdown_text

logger = logging.getLogger(__name__)

_OPTIONS = (
    *("num_hidden_layers", "hidden_size", "image_size", "patch_size", "use_gaussian_bias", "gaussian_bias_gate"),
    *("pooling", "num_register_tokens", "position_embedding_type", "num_jumbo_tokens", "window_size"),
    *("readout_blocks", "readout_smoothing"),
)
_RUN_KEYS = ("base_model", "datasets", "license")
_GENERATED_KEYS = ("library_name", "pipeline_tag", "model-index")


@dataclass(kw_only=True, frozen=True)
class CardSection:
    """What a card says about a model's task.

    Attributes:
        purpose: Ends the sentence "A vision transformer ...".
        scores: The scores to show, with their titles. The first is the one that ranks models.
        options: The config fields to list besides the encoder's.
        citations: Given a run's recipe, the methods that it trained with.
    """

    pipeline_tag: str
    purpose: str
    scores: Mapping[str, str]
    options: tuple[str, ...] = ()
    has_classes: bool = True
    citations: Callable[[Json], list[Citation]] = lambda recipe: []


def plain_section(auto_class: str) -> CardSection:
    """Describe a model whose task is not known, by the pipeline of transformers that takes it."""
    from transformers.pipelines import SUPPORTED_TASKS

    tags = [
        tag
        for tag, pipeline in SUPPORTED_TASKS.items()
        if tag.startswith("image-") and auto_class in (known.__name__ for known in pipeline["pt"])
    ]
    tag = tags[0] if tags else "image-feature-extraction"
    purpose = f"for {tag.replace('-', ' ')}"
    return CardSection(pipeline_tag=tag, purpose=purpose, scores=SCORE_TITLES, has_classes="For" in auto_class)


def _metadata(section: CardSection, run: Json, scores: Mapping[str, float], name: str) -> Json:
    dataset = run.get("dataset")
    evaluations = [
        EvalResult(
            task_type=section.pipeline_tag,
            dataset_type=dataset or "imagefolder",
            dataset_name=_data_name(run),
            dataset_split=run.get("eval_split"),
            metric_type=key,
            metric_name=section.scores[key],
            metric_value=value,
        )
        for key, value in scores.items()
        if key in section.scores
    ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=section.pipeline_tag,
        license=run.get("license"),
        base_model=run.get("base_model"),
        datasets=[dataset] if dataset else None,
        tags=["vision", "modeling-locality"],
        model_name=name if evaluations else None,
        eval_results=evaluations or None,
    ).to_dict()


def _data_name(run: Json) -> str:
    return run.get("dataset") or run.get("data_name", "a local data set")


def _options(config: Json, section: CardSection) -> Json:
    options = {name: config[name] for name in (*_OPTIONS, *section.options) if name in config}
    if section.has_classes:
        options["num_labels"] = len(config["id2label"]) if config.get("id2label") else 2  # transformers' default
    if config.get("register_neurons"):
        options["register_neurons"] = f"{len(config['register_neurons'])} neurons"
    return options


def _classes(config: Json) -> list[tuple[int, str]]:
    return sorted((int(index), name) for index, name in (config.get("id2label") or {}).items())


def _generate(
    folder: Path, home: Path, section: CardSection, run: Json, results: Json, repo_id: str | None, step: int | None
) -> tuple[Json, str]:
    config = read_json(folder / CONFIG_FILE)
    name = (repo_id or home.resolve().name).rpartition("/")[2]
    titles = {**section.scores, **LOCALITY_TITLES}
    scores = {key: results[f"eval_{key}"] for key in titles if results.get(f"eval_{key}") is not None}
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    environment.filters["text"] = markdown_text
    body = environment.from_string(read_text(shipped("model_cards") / "template.md")).render(
        name=name,
        location=repo_id or ".",
        architecture="Swin transformer" if "window_size" in config else "vision transformer",
        purpose=section.purpose,
        pipeline_tag=section.pipeline_tag,
        base_model=run.get("base_model"),
        step=step,
        results={titles[key]: value for key, value in scores.items()},
        samples=results.get("eval_samples"),
        data_name=_data_name(run),
        eval_split=run.get("eval_split", "evaluation split"),
        has_plot=(folder / CARD_PLOT_FILE).exists(),
        options=_options(config, section),
        classes=_classes(config) if section.has_classes else [],
        citations=model_citations(config) + (section.citations(run["recipe"]) if "recipe" in run else []),
        min_transformers=MIN_TRANSFORMERS,
        recipe=fenced_yaml(run["recipe"]) if "recipe" in run else None,
    )
    metadata = _metadata(section, run, scores, name)
    claims = {key: value for key, value in metadata.items() if key in _RUN_KEYS and "recipe" in run}
    return metadata, claims_note(claims) + body.replace(END, "").strip()


def _read_if_there(path: Path) -> Json:
    return read_record(path) if path.exists() else {}


def _as_list(value: object) -> list:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def render_card(
    folder: Path,
    section: CardSection,
    *,
    run_folder: Path | None = None,
    results: Json | None = None,
    repo_id: str | None = None,
    step: int | None = None,
    remote_card: str | None = None,
    license: str | None = None,
    base_model: str | None = None,
) -> str:
    """Return the card of the model in `folder`, with the user's text and metadata from the local and the Hub's card."""
    home = run_folder or folder
    local = read_edits(read_text(home / CARD_FILE) if (home / CARD_FILE).exists() else "")
    remote = read_edits(remote_card or "")
    run = {"base_model": base_model or local.metadata.get("base_model")} | _read_if_there(home / RUN_FILE)
    if results is None:
        results = _read_if_there(folder / RUN_RESULTS_FILE)
    generated, body = _generate(folder, home, section, run, results, repo_id, step)

    metadata = {key: value for key, value in (remote.metadata | local.metadata).items() if key not in _GENERATED_KEYS}
    metadata |= generated
    if license:
        metadata["license"] = license
    tags = [tag for part in (generated, local.metadata, remote.metadata) for tag in _as_list(part.get("tags"))]
    metadata["tags"] = list(dict.fromkeys(tags))
    header = f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---"
    local, remote = without_generated(local, body), without_generated(remote, body)
    before, after = merge_edits(local, remote)
    if remote_card is not None:
        body = pushed_note(local) + body
    return "\n\n".join(part for part in (header, before, BEGIN, body, END, after) if part) + "\n"


def write_card(folder: Path, section: CardSection, **details: Any) -> None:
    """Write the card into `folder`. `details` are those of `render_card`."""
    write_text(folder / CARD_FILE, render_card(folder, section, **details))


def stage_card(output: OutputFolder, stage: Path, section: CardSection, **details: Any) -> None:
    """Write the card of the model in `stage`, which is on its way into `output`. The user's own README stays."""
    readme = output.path / CARD_FILE
    if os.path.lexists(readme):
        if readme.is_symlink() or not readme.is_file() or BEGIN.encode() not in readme.read_bytes():
            logger.warning(f"{readme} is left as it is. `locality push` adds its text to the model's card.")
            return
        output.adopt(CARD_FILE)
    write_card(stage, section, run_folder=output.path, **details)
