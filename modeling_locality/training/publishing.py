"""Pushing a model to the Hub while it trains."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import HubStrategy

from ..backbones.spec import auto_class_of
from ..core.errors import RunError, UserError
from ..reports.card import CUTMIX, CardSection, plain_section
from ..transforms.cutmix_collator import CutMixCollator
from .checkpoints import step_of
from .hub.upload import push_folder

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_PUSHES = 1800  # the Hub limits commits, and each one adds a copy of the weights to the history
_RETRY_SECONDS = 60  # training waits while a checkpoint's push is retried
# The arguments of the Trainer's `create_model_card`, with their names in a card's metadata.
_CARD_KEYS = {
    "language": "language",
    "license": "license",
    "tags": "tags",
    "finetuned_from": "base_model",
    "dataset_tags": "datasets",
}


def repo_name(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).resolve().name


def push_with_arguments(args: TrainingArguments, folder: Path, card: CardSection, **options: Any) -> CommitInfo:
    """Push `folder` to the repository that `args` name. Each of `options` that is not None wins over `args`."""
    merged = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
    merged |= {name: value for name, value in options.items() if value is not None}
    return push_folder(folder, repo_name(args), card, **merged)


def section_for(trainer: Trainer) -> CardSection:
    """Describe the model of a Trainer that runs no recipe, with CutMix if its collator applies that."""
    collator = trainer.data_collator
    mixes = isinstance(collator, CutMixCollator) and collator.cutmix_alpha and collator.mix_prob
    return replace(plain_section(auto_class_of(trainer.model)), methods=(CUTMIX,) if mixes else ())


def card_metadata(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the card's metadata for the arguments of the Trainer's `create_model_card`.

    The others only word the Trainer's own text. Our card takes its title and its task from the model.
    """
    return {key: given[name] for name, key in _CARD_KEYS.items() if given.get(name)}


class CheckpointPusher:
    """Pushes checkpoints as `hub_strategy` asks, but by default at most every half hour. A failed push only warns."""

    def __init__(self) -> None:
        self.last_push = -math.inf
        self._in_background: list[Future] = []

    def start(self, push: Callable[[], CommitInfo]) -> Future[CommitInfo]:
        self._in_background = [HfApi().run_as_future(push)]
        return self._in_background[0]

    def wait(self) -> None:
        """Let a push in the background finish, so that commits arrive in order."""
        wait(self._in_background)

    def push(self, trainer: Trainer, checkpoint: Path, card: CardSection) -> None:
        args = trainer.args
        wants_each = args.hub_always_push or args.hub_strategy == HubStrategy.ALL_CHECKPOINTS
        is_due = wants_each or time.monotonic() - self.last_push >= SECONDS_BETWEEN_PUSHES
        if args.hub_strategy == HubStrategy.END or not is_due:
            return
        self.wait()
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        state_folders = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
        try:
            push_with_arguments(
                args,
                checkpoint,
                card,
                message=f"Training in progress, step {step_of(checkpoint)}",
                state_folder=state_folders.get(args.hub_strategy),
                patience=_RETRY_SECONDS,
            )
        except (RunError, UserError) as error:
            logger.warning(f"{error}\nTraining goes on.")
        self.last_push = time.monotonic()
