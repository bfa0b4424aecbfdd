"""Stopping when the score no longer improves."""

import logging
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)


class EarlyStopping(TrainerCallback):
    """transformers' callback counts in memory. This one reads the log, so a resumed run stops at the same step."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def _check(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        scores = [entry[name] for entry in state.log_history if name in entry and entry["step"]]
        if not scores or state.global_step >= state.max_steps:
            return
        best = max(scores) if args.greater_is_better else min(scores)
        if len(scores) - 1 - scores.index(best) >= self.patience:
            logger.info(f"Stopping early: `{name}` has not improved in {self.patience} evaluations.")
            control.should_training_stop = True
            state.max_steps = state.global_step

    on_evaluate = on_train_begin = _check
