"""Converts a pretrained model to our classes, and can add test-time registers or a readout without any training."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import nn
from transformers import PreTrainedModel

from ..analysis.features.registers import MAX_IMAGES, MIN_COSINE, calibrate
from ..analysis.protocols.readout_choice import ReadoutChoice, choose_readout
from ..backbones.adapters import without_adapter
from ..backbones.conversion import Head, convert_checkpoint
from ..backbones.loading import ModelSource, Pretrained, announce, load_pretrained, open_backbone
from ..backbones.registry import require_family
from ..backbones.spec import label_names
from ..core.devices import announce_device, choose_device
from ..core.errors import UserError, some
from ..core.files import CONFIG_FILE, MODEL_FILES, RUN_FILE
from ..core.locations import is_hub_id, shell_word
from ..core.options import Options, Size, coerce, keys_of, parse_options
from ..core.output_folder import OutputFolder
from ..data.inputs import ImageInput, find_images
from ..data.options import DataOptions, MaskOptions
from ..data.sources.finding import find_source
from ..models import SegmentationModel
from ..reports.card import stage_card
from ..reports.formatting import markdown_table
from ..reports.scores import readout_table
from ..tasks.registry import TASKS, find_task, saved_card_section
from ..transforms.photos import Intensity
from .in_memory import data_location

logger = logging.getLogger(__name__)


@dataclass(kw_only=True, frozen=True)
class ConvertOptions(Options):
    """The head that `convert` gives a model, and the changes that it fits on data.

    Attributes:
        task: Give the model a head for `classification` or `segmentation`.
        num_labels: The number of classes. Other classes than the source's give a new head.
        test_time_registers: Remove outlier tokens, calibrating on the photos of `data`. 16 photos are enough.
        min_cosine: The lowest cosine similarity to the original CLS or pooled vector that calibration may leave.
        readout: `auto` chooses `readout_blocks` and `readout_smoothing` on the training masks of `data`.
        input_size: Choose the readout for photos of this shorter side, or height and width. By default their own.
        device: By default the accelerator, if there is one.
    """

    task: Literal["classification", "segmentation"] | None = None
    num_labels: PositiveInt | None = None
    test_time_registers: bool = False
    min_cosine: float = MIN_COSINE
    readout: Literal["auto"] | None = None
    input_size: Size | None = None
    device: str | None = None


@dataclass(frozen=True)
class ConversionPlan:
    """All that a call of `convert` asks for. `config_fields` are the fields to change in the model's config."""

    options: ConvertOptions
    data: DataOptions
    masks: MaskOptions
    config_fields: dict[str, Any]
    class_names: list[str] | None = None

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "ConversionPlan":
        declared = keys_of(ConvertOptions) | keys_of(DataOptions) | keys_of(MaskOptions)
        config_fields = {name: value for name, value in keywords.items() if name not in declared}
        names = _class_names(config_fields.pop("id2label", None), config_fields.pop("label2id", None))
        given = {name: value for name, value in keywords.items() if name in declared and value is not None}
        if "data" in given:
            given["data"] = data_location(given["data"])
        options, data, masks = parse_options(given, ConvertOptions, DataOptions, MaskOptions)
        return cls(options, data, masks, config_fields, names)

    def __post_init__(self) -> None:
        if self.class_names and self.options.num_labels not in (None, len(self.class_names)):
            raise UserError(f"`num_labels` is {self.options.num_labels}, but `id2label` has {len(self.class_names)}.")
        needs_data = self.options.test_time_registers or self.options.readout is not None
        if needs_data != bool(self.data.data):
            raise UserError(
                "`--data` and `--test_time_registers` or `--readout auto` go together: the registers are calibrated "
                "on its photos, and the readout is chosen on its masks."
            )
        data_flags = [f"`{name}`" for name in _changed_fields(self.data) | _changed_fields(self.masks)]
        if data_flags and not needs_data:
            raise UserError(f"{some(data_flags)} would have no effect without `--data`.")
        if self.options.input_size is not None and not self.options.readout:
            raise UserError("`input_size` is for `--readout auto`. To build the model for a size, give `image_size`.")
        if self.options.readout and self.config_fields.keys() & {"readout_blocks", "readout_smoothing"}:
            raise UserError("`--readout auto` chooses `readout_blocks` and `readout_smoothing`. Leave those out.")


def _class_names(id2label: object, label2id: Mapping[str, int] | None) -> list[str] | None:
    """Return the names in id order. As in transformers, an id may be written as text."""
    if id2label is None and label2id:
        id2label = {index: name for name, index in label2id.items()}
    if isinstance(id2label, Mapping):
        by_id = {coerce("id2label", index, int): name for index, name in id2label.items()}
        if sorted(by_id) != list(range(len(by_id))):
            raise UserError(f"The ids of `id2label` must run from 0 to {len(by_id) - 1}; got {some(sorted(by_id))}.")
        id2label = [by_id[index] for index in sorted(by_id)]
    names = coerce("id2label", id2label, list[str] | None)
    if names == []:
        raise UserError("`id2label` names no class.")
    if label2id and any(dict(enumerate(names)).get(int(index)) != str(name) for name, index in label2id.items()):
        raise UserError("`label2id` disagrees with `id2label`. Give only `id2label`.")
    return names


def _changed_fields(options: DataOptions | MaskOptions) -> dict[str, Any]:
    """Return the options that differ from their defaults."""
    keys = keys_of(type(options))
    return {name: getattr(options, name) for name in keys if getattr(options, name) != keys[name].default}


class ConvertedModel(NamedTuple):
    model: PreTrainedModel
    register_outcome: str | None  # a sentence on what the test-time registers changed
    readout_choice: ReadoutChoice | None


def convert(
    source: ModelSource,
    *,
    task: str | None = None,
    num_labels: int | None = None,
    id2label: Mapping[int, str] | Sequence[str] | None = None,
    output_dir: str | os.PathLike | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a pretrained model into the matching locality class, ready to train.

    An added Gaussian bias has a gate that starts at 0, so the outputs stay the same until it is trained. Other options
    can change the outputs, and the size of the change is logged. A weight left unused or uninitialised is an error.

    Args:
        source: A Hub id, a folder or a model: transformers' ViT, DeiT, MAE, DINOv2, DINOv3, CLIP, SigLIP or Swin, a
            timm ViT, the LocAt authors' checkpoints, or ours. Of a model such as LLaVA, the vision tower is taken.
        task: `classification` or `segmentation`. By default the source's own, and classification if it has none but
            classes are given.
        num_labels: The number of classes. Other classes than the source's give a new head.
        id2label: The names of the classes, as a list or by id.
        output_dir: Also save the model here, with its card.
        options: Config fields to change, such as `use_gaussian_bias` or `readout_blocks`; `attn_implementation`; and
            the command's other flags, such as `readout="auto"` or `test_time_registers=True`, with `data`.

    Returns:
        The model. Its preprocessing is `model.image_processor`, which `save_pretrained` saves too.
    """
    attention = options.pop("attn_implementation", None)
    plan = ConversionPlan.parse(options | {"task": task, "num_labels": num_labels, "id2label": id2label})
    converted = run_conversion(source, plan, output_dir)
    if attention is not None:
        converted.model.set_attn_implementation(attention)
    if converted.register_outcome:
        logger.warning(converted.register_outcome)
    if converted.readout_choice:
        header, rows = readout_table(converted.readout_choice)
        logger.warning(markdown_table([header, *[list(map(str, row)) for row in rows]]))
    return converted.model


def add_test_time_registers(
    model: ModelSource, images: ImageInput, *, min_cosine: float = MIN_COSINE
) -> PreTrainedModel:
    """Return a converted copy of `model` in which the high-norm outliers move from patches to a few extra tokens.

    The blocks and neurons are chosen on half of `images`, and the effect on the other half is logged. A model without
    outliers is only converted.

    Args:
        model: Anything that `convert` reads.
        images: Anything that `analyze` takes as data. Up to 64 are used.
        min_cosine: The lowest cosine similarity to the original CLS token (or else pooled vector) that is accepted.
    """
    converted = convert_checkpoint(model, {}).model
    converted.to(next(model.parameters()).device if isinstance(model, nn.Module) else choose_device())
    announce(converted)
    calibrated, outcome = calibrate(converted, images, min_cosine)
    logger.warning(outcome)
    return calibrated


def run_conversion(source: ModelSource, plan: ConversionPlan, output_dir: str | os.PathLike | None) -> ConvertedModel:
    """Convert `source`, fit the registers and the readout that `plan` asks for, and save it if there is a folder."""
    output = None
    if output_dir is not None:
        output = OutputFolder(output_dir)
        if (output.path / CONFIG_FILE).exists() or (output.path / RUN_FILE).exists():
            raise UserError(f"{output_dir} already holds a model or a run. Choose another folder.")
        output.require_free(*MODEL_FILES)
    device = choose_device(plan.options.device) if plan.data.data else torch.device("cpu")
    announce_device(device, "float32")
    pretrained = load_pretrained(source)
    model = convert_checkpoint(pretrained, plan.config_fields, *_head_and_classes(pretrained, plan)).model
    model.image_processor = model.fit_processor(model.image_processor)
    if is_hub_id(pretrained.name) and pretrained.name != type(pretrained.model).__name__:
        model.config.base_model_name = pretrained.name
    converted = _fit_on_data(model.to(device), plan)
    if output is not None:
        with output.writing("the model") as stage:
            converted.model.save_pretrained(stage)
            stage_card(output, stage, saved_card_section(stage), base_model=model.config.base_model_name)
        # An adapter that is added later finds its base model by this name.
        converted.model.name_or_path = converted.model.config.name_or_path = str(output.path)
    return converted


def _head_and_classes(source: Pretrained, plan: ConversionPlan) -> tuple[Head | None, list[str]]:
    """Return the head that the plan asks for and its classes, or None if the source keeps what it has."""
    options = plan.options
    if not (options.task or options.num_labels or plan.class_names):
        return None, []
    family = require_family(source.model)
    spec = family.spec(family.convertible_part(without_adapter(source.model)))
    own_task = find_task(spec.auto_class, spec.make_config()) if spec.has_head else None
    task = TASKS[options.task] if options.task else own_task or TASKS["classification"]
    if plan.class_names:
        return task.head, plan.class_names
    own_names = label_names(spec.make_config()) if task is own_task else []
    if own_names and options.num_labels in (None, len(own_names)):
        return None, []
    if options.num_labels is None:
        raise UserError(f"{source.name} has no head for {options.task}. Give `id2label` or `num_labels` for a new one.")
    return task.head, [f"LABEL_{index}" for index in range(options.num_labels)]


def _fit_on_data(model: PreTrainedModel, plan: ConversionPlan) -> ConvertedModel:
    """Add the test-time registers and choose the readout, in that order, because registers change the features."""
    options = plan.options
    if options.readout and not hasattr(model.config, "readout_blocks"):
        raise UserError("A readout averages blocks on one grid, and each stage of Swin has its own.")
    if options.readout and isinstance(model, SegmentationModel):
        raise UserError("This segmenter's head was trained on its present readout. Choose one for its backbone.")
    register_outcome = choice = None
    if options.test_time_registers:
        photos = find_images(plan.data.data, MAX_IMAGES, "train", Intensity.of(model.image_processor), plan.data)
        model, register_outcome = calibrate(model, photos, options.min_cosine)
    if options.readout:
        choice = choose_readout(*open_backbone(model), plan.data, plan.masks, options.input_size)
        winner = choice.winner  # the model's present readout, unless another is clearly better
        model.config.readout_blocks = list(winner.blocks) if winner else None
        model.config.readout_smoothing = winner.smoothing if winner else 0.0
    return ConvertedModel(model.cpu(), register_outcome, choice)


def comparison_command(source: str, folder: str, plan: ConversionPlan) -> str:
    """Return the `locality evaluate` command that compares the converted model in `folder` with its source."""
    protocol = _protocol_for(plan)
    flags: dict[str, Any] = _changed_fields(plan.data) if protocol else {"data": "my-masks/"}
    flags.pop("max_train_samples", None)  # it shortened the fitting, and should not limit the evaluation
    if plan.data.holdout_fraction == 0:
        flags.pop("holdout_fraction", None)  # it would leave nothing to score
    if protocol == "hummingbird":
        flags |= _changed_fields(plan.masks)
    if plan.options.input_size is not None:
        flags["input_size"] = plan.options.input_size
    words = ["locality evaluate", shell_word(source), shell_word(folder), "--protocol", protocol or "hummingbird"]
    words += ["--data", shell_word(flags.pop("data"))]
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{name}", shlex.join(map(str, values))]
    return " ".join(words)


def _protocol_for(plan: ConversionPlan) -> str | None:
    """Return the evaluation protocol that suits the labels of the plan's data, or None if it has no usable labels."""
    if plan.options.readout:
        return "hummingbird"
    if not plan.data.data:
        return None
    try:
        source = find_source(plan.data)
    except UserError:  # calibrating needed only the photos, so broken labels are not an error here
        return None
    if source.has_masks:
        return "hummingbird"
    return "knn" if len(source.class_names or ()) > 1 else None
