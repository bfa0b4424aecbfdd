"""Pushing a model to the Hub while it trains."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import TrainingArguments
from transformers.trainer_utils import HubStrategy

from ..core.errors import RunError, UserError
from ..reports.card import CardSection
from .checkpoints import step_of
from .hub.upload import push_folder

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_PUSHES = 1800  # the Hub limits commits, and each one adds a copy of the weights to the history
_RETRY_SECONDS = 60  # training waits while a checkpoint's push is retried


def repo_name(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).resolve().name


def push_with_arguments(args: TrainingArguments, folder: Path, card: CardSection, **options: Any) -> CommitInfo:
    """Push `folder` to the repository that `args` name. Each of `options` that is not None wins over `args`."""
    merged = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
    merged |= {name: value for name, value in options.items() if value is not None}
    return push_folder(folder, repo_name(args), card, **merged)


class CheckpointPusher:
    """Pushes checkpoints as `hub_strategy` asks, but by default at most every half hour. A failed push only warns."""

    def __init__(self) -> None:
        self.last_push = -math.inf

    def push(self, args: TrainingArguments, checkpoint: Path, card: CardSection) -> None:
        wants_each = args.hub_always_push or args.hub_strategy == HubStrategy.ALL_CHECKPOINTS
        is_due = wants_each or time.monotonic() - self.last_push >= SECONDS_BETWEEN_PUSHES
        if args.hub_strategy == HubStrategy.END or not is_due:
            return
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
