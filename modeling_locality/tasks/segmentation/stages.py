"""Training a segmenter in two stages: first the head alone on cached features, and then the backbone too."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ...core.options import Options
from ...training.time_budget import NO_STEP_LIMIT, expected_steps
from .cutmix_views import CutMixCache
from .feature_cache import FeatureCache

logger = logging.getLogger(__name__)

BACKBONE_WARMUP_STEPS = 30
SECOND_STAGE_HEAD_RATE = 0.25  # the head is nearly trained by then, and has few steps left to recover from noise
_EVAL_CACHE_BYTES = 2**28
# The model starts to label photos itself after this many steps, or after this share of a shorter run.
_STEPS_BEFORE_LABELLING = 400
_SHARE_BEFORE_LABELLING = 0.15


@dataclass(kw_only=True, frozen=True)
class StageOptions(Options):
    """The first stage of a run.

    Attributes:
        head_first_steps: Train the head alone for this many steps, on features that are computed once.
        feature_cache_gb: The most memory that those features take in each process. The rest go to the disk.
        cutmix_views: Also train on CutMix views. `auto` does so with at most 50 masks, or with `unlabeled_data`.
    """

    head_first_steps: NonNegativeInt = 0
    feature_cache_gb: NonNegativeFloat = 3.0
    cutmix_views: bool | Literal["auto"] = False


class Stages(TrainerCallback, ExportableState):  # checkpoints store its state under this name
    """Trains the head alone for `head_steps`, and then fine-tunes the backbone with it.

    Fine-tuning the backbone only briefly lowers the score. So under a time budget the second stage starts only if
    half of the time is left, and otherwise the first goes on to the end.
    """

    def __init__(self, cache: FeatureCache, head_steps: int) -> None:
        self.cache = cache
        self.head_steps = head_steps
        self.head_parameters = set(cache.model.segmentation_head.parameters())
        self.backbone_is_trainable = any(parameter.requires_grad for parameter in cache.model.base_model.parameters())
        self.backbone_joins = self.backbone_is_trainable
        self._scheduled_rates: list[float] = []
        self._eval_features: dict[bytes, list[Tensor]] = {}
        self._free_eval_bytes = _EVAL_CACHE_BYTES

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"backbone_joins": self.backbone_joins}}

    def trains_head_alone(self, step: int) -> bool:
        return step < self.head_steps or not self.backbone_joins

    def batches(self, args: TrainingArguments, state: TrainerState) -> Iterator[dict[str, Any]]:
        """Yield the first stage's batches. The second stage has CutMix views, or else the loader's own batches."""
        while self.trains_head_alone(state.global_step):
            self._start_labelling(state)
            self.cache.grow(state.global_step)
            yield from _for_one_step(self.cache.draw_batch, args, state)
        logger.info("The backbone now trains too.")
        self._drop_caches()
        while isinstance(self.cache, CutMixCache):
            self._start_labelling(state)
            yield from _for_one_step(self.cache.draw_uncached_batch, args, state)

    def _start_labelling(self, state: TrainerState) -> None:
        if isinstance(self.cache, CutMixCache) and self.cache.unlabeled is not None:
            first_step = min(_STEPS_BEFORE_LABELLING, _SHARE_BEFORE_LABELLING * expected_steps(state))
            self.cache.labels_photos |= state.global_step >= first_step

    def _evaluate_from_cache(self, model: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
        """A forward pre-hook that runs the frozen backbone only once on each evaluation photo."""
        if model.training or "feature_maps" in kwargs:
            return None
        pixel_values = kwargs["pixel_values"]
        key = hashlib.sha256(pixel_values.float().cpu().numpy().tobytes()).digest()
        if key not in self._eval_features:
            if self._free_eval_bytes <= 0:
                return None
            self._eval_features[key] = [each.clone() for each in model.head_inputs(pixel_values)]
            self._free_eval_bytes -= sum(each.nbytes for each in self._eval_features[key])
        return args, kwargs | {"feature_maps": self._eval_features[key]}

    def _drop_caches(self) -> None:
        self._hook.remove()
        self._eval_features.clear()
        self.cache.clear()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._hook = self.cache.model.register_forward_pre_hook(self._evaluate_from_cache, with_kwargs=True)
        if state.global_step:
            self.backbone_joins = state.stateful_callbacks["Stages"]["attributes"]["backbone_joins"]
        if self.trains_head_alone(state.global_step) and 0 < state.global_step < expected_steps(state):
            logger.info("Computing the cached features again, to resume.")
            self._start_labelling(state)
            self.cache.grow(state.global_step - 1)
        kwargs["train_dataloader"].ready_batches = self.batches(args, state)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        steps_done = state.global_step + 1
        if steps_done == self.head_steps and args.max_steps == NO_STEP_LIMIT:
            self.backbone_joins &= expected_steps(state) >= 2 * self.head_steps
        groups = kwargs["optimizer"].param_groups
        self._scheduled_rates = [group["lr"] for group in groups]
        if self.trains_head_alone(state.global_step):
            return
        warmed = min((steps_done - self.head_steps) / BACKBONE_WARMUP_STEPS, 1)
        for group in groups:
            is_head = self.head_parameters.issuperset(group["params"])
            group["lr"] *= SECOND_STAGE_HEAD_RATE if is_head else warmed

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group, rate in zip(kwargs["optimizer"].param_groups, self._scheduled_rates, strict=True):
            group["lr"] = rate

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._drop_caches()
        if self.backbone_is_trainable and self.trains_head_alone(state.global_step - 1):
            logger.warning(
                "Only the head was trained, which scores best in a run this short. For the backbone, LoRA or the "
                f"Gaussian bias to train, run longer or give fewer `--head_first_steps` than {self.head_steps}."
            )

    def count_used_photos(self, state: TrainerState) -> int:
        """Return how many training photos the finished run has used. The second stage draws from all of them."""
        if self.trains_head_alone(state.global_step - 1):
            return self.cache.num_photos_at(state.global_step - 1)
        return len(self.cache.rows)


def _for_one_step(
    draw_batch: Callable[[np.random.Generator], dict[str, Any]], args: TrainingArguments, state: TrainerState
) -> Iterator[dict[str, Any]]:
    """Yield the batches of the current step. With gradient accumulation, there are several."""
    step = state.global_step
    rng = np.random.default_rng([args.seed, args.process_index, step])
    while state.global_step == step:
        yield draw_batch(rng)
