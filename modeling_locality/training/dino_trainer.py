"""`task: dino` on the same Trainer. Every saved folder is the teacher, as an ordinary backbone."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import TrainerCallback

from ..analysis.inputs import Images
from ..data.views import MultiCropCollator
from ..errors import UserError
from ..evaluation.frozen import Features, knn_scores
from ..inference.devices import evaluating, to_model
from ..inference.scoring import Scorer
from ..metrics.scores import Accuracy
from .trainer import LocalityTrainer

STATE_FILE = "dino_state.safetensors"
KNN_MEMORY = 5000  # training images behind the k-NN score that is logged


def cosine_ramp(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _features(model: Any, pixel_values: Tensor) -> Tensor:
    encoder = model.teacher["encoder"]
    return encoder(to_model(pixel_values, encoder)).pooler_output.float().cpu().clone()


class _KnnScorer(Scorer):
    """k-NN accuracy where there are labels; otherwise only a count."""

    metric: Accuracy

    def __init__(self, memory: Features | None) -> None:
        super().__init__()
        self.memory, self.metric = memory, Accuracy()

    def add(self, model: Any, batch: Mapping[str, Tensor]) -> None:
        if self.memory is not None and "labels" in batch:
            scores = knn_scores(self.memory, _features(model, batch["pixel_values"]), int(self.memory[1].max()) + 1)
            self.metric.add(scores, batch["labels"])
        self._count(len(batch["pixel_values"]))

    def compute(self) -> dict[str, Any]:
        scores = super().compute()
        return ({"knn_accuracy": scores["accuracy"]} if self.metric.counts[0] else {}) | {"samples": scores["samples"]}


class _Schedules(TrainerCallback):
    """Everything here follows from the step alone, so a resumed run needs no more than the weights and the centre."""

    def __init__(self) -> None:
        self.teacher_sum: Any = 0  # over this step's batches, with their count as the last entry

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        decay = cosine_ramp(args.weight_decay, model.options.final_weight_decay, state.global_step / state.max_steps)
        for group in optimizer.param_groups:
            if group["weight_decay"]:
                group["weight_decay"] = decay or math.ulp(0)  # zero marks the groups that are never decayed

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        momentum = cosine_ramp(model.options.teacher_momentum, 1, state.global_step / state.max_steps)
        torch._foreach_lerp_(list(model.teacher.parameters()), list(model.student.parameters()), 1 - momentum)
        total, self.teacher_sum = self.teacher_sum, 0
        if args.world_size > 1:
            dist.all_reduce(total)
        model.center.lerp_(total[:-1] / total[-1], 1 - model.options.center_momentum)


class DinoTrainer(LocalityTrainer):
    _seeded_collators = (MultiCropCollator,)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise UserError("DINO needs a whole teacher on each process. Use `accelerate launch` with DDP, or one GPU.")
        if self.args.load_best_model_at_end:
            raise UserError("`load_best_model_at_end` does not apply to DINO, whose result is the final teacher.")
        self._schedules = _Schedules()
        self.add_callback(self._schedules)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # The prototypes wait for one epoch. A stream counts as one epoch, so there they wait for a hundredth.
        is_early = (self.state.epoch or 0) < (1 if hasattr(self.train_dataset, "__len__") else 0.01)
        loss, teacher = model(**inputs, freeze_prototypes=is_early)
        rows = teacher.flatten(0, 1)
        self._schedules.teacher_sum += torch.cat([rows.sum(0), rows.new_tensor([len(rows)])])
        return loss

    def _make_scorer(self) -> Scorer:
        features, labels = [], []
        with evaluating(self.model), self.accelerator.autocast():
            images = Images(self.train_dataset, limit=KNN_MEMORY)
            for batch in images.batches(lambda: self.processing_class, self.args.eval_batch_size):
                if None in batch.labels or self._stop.number:
                    return _KnnScorer(None)
                features.append(_features(self.model, batch.pixel_values))
                labels += batch.labels
        return _KnnScorer((torch.cat(features), torch.tensor(labels)))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            self.model.teacher["encoder"].save_pretrained(folder)
            self.processing_class.save_pretrained(folder)
            if folder != Path(self.args.output_dir):
                save_file(self.model.state_dict(), folder / STATE_FILE)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.model.load_state_dict(load_file(Path(resume_from_checkpoint, STATE_FILE)))
