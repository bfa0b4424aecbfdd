"""A run's settings: a recipe's keys, parsed into the dataclasses that own them."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Generic, Literal, TypeVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ..core.errors import UserError
from ..core.options import Options
from ..data.options import DataOptions
from ..training.optimizers import OptimizerOptions

TaskOptions = TypeVar("TaskOptions")


@dataclass(kw_only=True, frozen=True)
class RunOptions(Options):
    """What to train, and from where.

    Attributes:
        task: `classification`, `segmentation` or `dino`.
        model_type: `locality_vit` or `locality_swin`, when training from scratch.
        model: A checkpoint to start from. It can be any that `convert` reads.
        trainable: `all`, `head`, `head_and_bias` or `lora`.
        trainable_blocks: With `all` or `lora`, train only this many of the last blocks.
        lora_rank: The rank of LoRA's adapters.
        max_minutes: Fit the run into this time. The final scoring and saving come on top.
        early_stopping_patience: Stop after this many evaluations without a better score, and keep the best checkpoint.
        progress_samples: Score only this many images while training. The finished model is scored on all.
        attn_implementation: `sdpa`, `eager` or `gaussian_flash`, while training. The saved model does not keep it.
        locality_images: How many evaluation images the locality metrics use; 0 turns them off.
        license: The licence for the model card. None is claimed without it.
        overwrite: Start again in a folder that holds a finished or different run.
    """

    task: str = "classification"
    model_type: str = "locality_vit"
    model: str | None = None
    trainable: Literal["all", "head", "head_and_bias", "lora"] = "all"
    trainable_blocks: PositiveInt | None = None
    lora_rank: PositiveInt = 16
    max_minutes: PositiveFloat | None = None
    early_stopping_patience: PositiveInt | None = None
    progress_samples: PositiveInt | None = None
    attn_implementation: Literal["sdpa", "eager", "gaussian_flash"] = "sdpa"
    locality_images: NonNegativeInt = 256
    license: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trainable == "lora" and find_spec("peft") is None:
            raise UserError("`trainable: lora` needs peft. Install it with `pip install peft`.")


@dataclass(kw_only=True, frozen=True)
class Settings(Generic[TaskOptions]):
    """Everything that a recipe says, parsed and checked."""

    run: RunOptions
    data: DataOptions
    optimizer: OptimizerOptions
    task: TaskOptions
    config: dict[str, Any]  # the fields that the recipe sets on the model's config
    training: dict[str, Any]  # the fields that it sets on `TrainingArguments`, some of which may still be `auto`
    default_metric: str  # the score that chooses the best checkpoint, unless `metric_for_best_model` names one
