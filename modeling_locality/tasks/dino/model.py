"""DINO's student, teacher and loss (arXiv 2104.14294). With `pooling: prr`, both heads read the PRR-pooled vector."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...core.options import Options, Share

BOTTLENECK = 256


@dataclass(kw_only=True, frozen=True)
class DinoOptions(Options):
    """DINO's head and schedules. The teacher's momentum rises to 1 and `weight_decay` to its final value, by a cosine.

    Attributes:
        num_prototypes: The width of the head's output.
        head_hidden_size: The width of its two hidden layers.
        teacher_temperature: The temperature of the teacher's softmax.
        student_temperature: The temperature of the student's softmax.
        teacher_momentum: The teacher's EMA momentum at the start.
        center_momentum: The EMA momentum of the centre that is taken off the teacher's output.
        final_weight_decay: The weight decay at the last step.
    """

    num_prototypes: PositiveInt = 65_536
    head_hidden_size: PositiveInt = 2048
    teacher_temperature: PositiveFloat = 0.04
    student_temperature: PositiveFloat = 0.1
    teacher_momentum: Share = 0.996
    center_momentum: Share = 0.9
    final_weight_decay: Share = 0.4


class DinoHead(nn.Module):
    """An MLP, an L2 norm, and the cosines with learned prototypes (a weight-normalised layer with its gain at 1)."""

    def __init__(self, width: int, options: DinoOptions) -> None:
        super().__init__()
        hidden = options.head_hidden_size
        layers = [nn.Linear(width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, BOTTLENECK)]
        for layer in layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes = nn.Linear(BOTTLENECK, options.num_prototypes, bias=False)

    def forward(self, features: Tensor, freeze_prototypes: bool = False) -> Tensor:
        prototypes = self.prototypes.weight.detach() if freeze_prototypes else self.prototypes.weight
        bottleneck = self.mlp(features).float()
        # The cosines stay in float32, because the low temperature magnifies bfloat16's rounding to a tenth of a logit.
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(F.normalize(bottleneck, dim=-1), F.normalize(prototypes, dim=-1))


def dino_loss(teacher: Tensor, student: Tensor, center: Tensor, options: DinoOptions) -> Tensor:
    """Return the mean cross-entropy over all pairs of a teacher view and a different student view.

    `teacher` and `student` are (views, batch, prototypes).
    """
    targets = ((teacher - center) / options.teacher_temperature).softmax(-1)
    predictions = (student / options.student_temperature).log_softmax(-1)
    all_pairs = (targets.sum(0) * predictions.sum(0)).sum(-1)
    same_view = (targets * predictions[: len(targets)]).sum((0, -1))
    return (same_view - all_pairs).mean() / (len(teacher) * (len(student) - 1))


class Dino(nn.Module):
    """The student and the teacher. The teacher is registered first, so the locality metrics measure its backbone."""

    def __init__(self, encoder: PreTrainedModel, options: DinoOptions) -> None:
        super().__init__()
        self.config = encoder.config
        self.options = options
        student = nn.ModuleDict({"encoder": encoder, "head": DinoHead(encoder.pooled_width, options)})
        self.teacher = copy.deepcopy(student).requires_grad_(False)
        self.student = student
        self.center = nn.Buffer(torch.zeros(options.num_prototypes))

    def activation_checkpointing_enable(self, **options: Any) -> None:
        self.student["encoder"].activation_checkpointing_enable(**options)  # type: ignore[operator]

    def gradient_checkpointing_enable(self, **options: Any) -> None:
        """Turn on activation checkpointing. transformers 5.17 calls it by this name."""
        self.student["encoder"].gradient_checkpointing_enable(**options)  # type: ignore[operator]

    def forward(
        self, global_views: Tensor, local_views: Tensor | None = None, freeze_prototypes: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, and the teacher's (2, batch, prototypes) output, from which the centre is updated."""

        def encode(network: nn.ModuleDict, views: Tensor) -> Tensor:
            return network["encoder"](views.flatten(0, 1)).pooler_output.unflatten(0, views.shape[:2])

        with torch.no_grad():
            teacher = self.teacher.eval()["head"](encode(self.teacher, global_views))
        features = encode(self.student, global_views)
        if local_views is not None:
            features = torch.cat([features, encode(self.student, local_views)])
        student = self.student["head"](features, freeze_prototypes)
        return dino_loss(teacher, student, self.center, self.options), teacher
