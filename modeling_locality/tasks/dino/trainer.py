"""Training DINO with the Trainer. Every saved model is the teacher's backbone."""

import math
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from ...core.devices import evaluating
from ...core.files import DINO_STATE_FILE
from ...data.inputs import Images
from ...metrics.scorer import Scorer
from ...training.optimizers import is_decayed
from ...training.time_budget import expected_steps
from ...training.trainer import LocalityTrainer
from .model import Dino
from .scorer import KnnScorer, teacher_features

KNN_MEMORY = 5000  # the number of training images that the logged k-NN accuracy searches


def cosine_ramp(start: float, end: float, state: TrainerState) -> float:
    """Return the present value of a cosine schedule that goes from `start` to `end` over the run."""
    progress = state.global_step / expected_steps(state)
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class TeacherUpdates(TrainerCallback):
    """Schedules the weight decay, and updates the teacher and its centre after each step.

    The schedules depend only on the step, so a resumed run needs nothing but the weights and the centre.
    """

    def __init__(self, model: Dino) -> None:
        self.model = model
        self._decayed = {tensor for name, tensor in model.student.named_parameters() if is_decayed(name, tensor)}
        self._sums: list[Tensor] = []  # for each batch, the sum of the teacher's outputs and then their count

    def add_teacher_outputs(self, outputs: Tensor) -> None:
        rows = outputs.flatten(0, 1)
        self._sums.append(torch.cat([rows.sum(0), rows.new_tensor([len(rows)])]))

    @torch.no_grad()
    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        decay = cosine_ramp(args.weight_decay, self.model.options.final_weight_decay, state)
        for group in kwargs["optimizer"].param_groups:
            decayed = [parameter for parameter in group["params"] if parameter in self._decayed]
            if len(decayed) == len(group["params"]):
                group["weight_decay"] = decay
                continue
            # With `weight_decay: 0` at the start, one group holds both kinds of parameter, so we decay them here.
            for parameter in decayed:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * decay)

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        model = self.model
        update_average = get_ema_multi_avg_fn(cosine_ramp(model.options.teacher_momentum, 1, state))
        update_average(list(model.teacher.parameters()), list(model.student.parameters()), None)
        total = reduce(torch.add, self._sums)
        self._sums.clear()
        if args.world_size > 1:
            dist.all_reduce(total)
        model.center.lerp_(total[:-1] / total[-1], 1 - model.options.center_momentum)


class DinoTrainer(LocalityTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._teacher_updates = TeacherUpdates(self.model)
        self.callback_handler.callbacks.insert(0, self._teacher_updates)  # before a time budget counts the step

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        return super().create_optimizer(self.model.student)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # The prototypes are frozen for the first epoch. A stream is one long epoch, so there it is the first hundredth.
        frozen_epochs = 1 if has_length(self.train_dataset) else 0.01
        loss, teacher_outputs = model(**inputs, freeze_prototypes=(self.state.epoch or 0) < frozen_epochs)
        self._teacher_updates.add_teacher_outputs(teacher_outputs)
        return loss

    def make_scorer(self) -> Scorer:
        features = []
        labels = []
        with evaluating(self.model), self.accelerator.autocast():
            images = Images(self.train_dataset, limit=KNN_MEMORY)
            for batch in images.batches(lambda: self.data_collator.processor, self.args.eval_batch_size):
                if None in batch.labels or self.safe_stop.signal_number:
                    return KnnScorer()
                features.append(teacher_features(self.model, batch.pixel_values))
                labels += batch.labels
        return KnnScorer((torch.cat(features), torch.tensor(labels)))

    def model_to_save(self) -> PreTrainedModel:
        return self.model.teacher["encoder"]

    def save_trained_weights(self, checkpoint: Path) -> None:
        save_file(self.model.state_dict(), checkpoint / DINO_STATE_FILE)

    def load_trained_weights(self, checkpoint: Path) -> bool:
        self.model.load_state_dict(load_file(checkpoint / DINO_STATE_FILE))
        return True
