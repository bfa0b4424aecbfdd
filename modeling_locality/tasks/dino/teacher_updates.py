"""DINO's weight decay, teacher and centre, step by step."""

import math
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...trainer.optimizers import is_decayed
from .model import Dino


def cosine_ramp(start: float, end: float, state: TrainerState) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * (state.global_step / state.max_steps))) / 2


class TeacherUpdates(TrainerCallback):
    """Everything here follows from the step alone, so a resumed run needs no more than the weights and the centre."""

    def __init__(self, model: Dino) -> None:
        self.model = model
        self._decayed = {tensor for name, tensor in model.student.named_parameters() if is_decayed(name, tensor)}
        self._sums: list[Tensor] = []  # of the teacher's outputs in each batch, with their count as the last entry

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
            # A run that starts with no decay has groups of both kinds, and its checkpoints fix those groups.
            for parameter in decayed:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * decay)

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        model = self.model
        average = get_ema_multi_avg_fn(cosine_ramp(model.options.teacher_momentum, 1, state))
        average(list(model.teacher.parameters()), list(model.student.parameters()), None)
        total = reduce(torch.add, self._sums)
        self._sums.clear()
        if args.world_size > 1:
            dist.all_reduce(total)
        model.center.lerp_(total[:-1] / total[-1], 1 - model.options.center_momentum)
