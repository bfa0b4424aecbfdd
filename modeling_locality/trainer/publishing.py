"""The part of `LocalityTrainer` that writes cards and pushes. Other people's models keep the Trainer's own ways."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import TrainingArguments
from transformers.trainer_utils import HubStrategy

from ..backbones.families.locality import is_ours
from ..backbones.spec import auto_class_of
from ..core.errors import RunError
from ..core.storage import Json
from ..hub.upload import open_repo, push_folder
from ..reports.card import CardSection, plain_section, write_card
from .resuming import ResumableTrainer

logger = logging.getLogger(__name__)


SECONDS_BETWEEN_PUSHES = 1800  # the Hub limits commits, and each one adds a copy of the weights to the history
_CHECKPOINT_PATIENCE = 60  # seconds; training waits meanwhile


class PublishingTrainer(ResumableTrainer):
    card_section: CardSection | None = None  # a run sets its task's
    _last_push = -math.inf

    @property
    def _saves_our_model(self) -> bool:
        """peft saves only its adapter, with a card of its own."""
        return is_ours(self.model) and not hasattr(self.model, "peft_config")

    def latest_results(self) -> Json:
        """Return the last evaluation, if it was of the present weights."""
        evaluations = [entry for entry in self.state.log_history if "eval_runtime" in entry]
        return evaluations[-1] if evaluations and evaluations[-1]["step"] == self.state.global_step else {}

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = open_repo(repo_name(self.args), private, token or self.args.hub_token)
            self.push_in_progress = None

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the card of the model saved in `output_dir`, keeping whatever the user added to it."""
        if not self._saves_our_model:
            super().create_model_card(*args, **kwargs)
        elif self.is_world_process_zero():
            folder = Path(self.args.output_dir)
            write_card(folder, self._section(), results=self.latest_results(), license=kwargs.get("license"))

    def push_checkpoint(self, checkpoint: Path) -> None:
        strategy = self.args.hub_strategy
        if not self._saves_our_model:
            super().push_checkpoint(checkpoint)
        elif self.is_world_process_zero() and self._push_is_due():
            folders = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
            message = f"Training in progress, step {self.state.global_step}"
            try:
                self._push(
                    checkpoint, message=message, state_folder=folders.get(strategy), patience=_CHECKPOINT_PATIENCE
                )
            except RunError as error:
                logger.warning(f"{error}\nTraining goes on.")
            self._last_push = time.monotonic()

    def _push_is_due(self) -> bool:
        if self.args.hub_strategy == HubStrategy.END:
            return False
        wants_each = self.args.hub_always_push or self.args.hub_strategy == HubStrategy.ALL_CHECKPOINTS
        return wants_each or time.monotonic() - self._last_push >= SECONDS_BETWEEN_PUSHES

    def push_to_hub(
        self, commit_message: str | None = "End of training", blocking: bool = True, **kwargs: Any
    ) -> CommitInfo | None:
        """Save the model and upload it with its processor, remote code and card. It waits for the upload."""
        if not self._saves_our_model:
            return super().push_to_hub(commit_message, blocking, **kwargs)
        folder = Path(self.args.output_dir)
        self.write_final_model(folder)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**kwargs)
        options = {name: kwargs.get(name) for name in ("token", "revision", "private")}
        return self._push(folder, message=commit_message, results=self.latest_results(), **options)

    def _section(self) -> CardSection:
        return self.card_section or plain_section(auto_class_of(self.model))

    def _push(self, folder: Path, **options: Any) -> CommitInfo:
        args = self.args
        defaults = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
        given = {name: value for name, value in options.items() if value is not None}
        return push_folder(folder, repo_name(args), self._section(), **(defaults | given))


def repo_name(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).resolve().name
