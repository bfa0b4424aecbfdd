"""DINO on the same Trainer. Every saved folder is the teacher, as an ordinary backbone."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...core.devices import evaluating
from ...core.errors import UserError
from ...core.files import DINO_STATE_FILE
from ...data.inputs import Images
from ...metrics.scorer import Scorer
from ...trainer.trainer import LocalityTrainer
from .scorer import KnnScorer, teacher_features
from .teacher_updates import TeacherUpdates

KNN_MEMORY = 5000  # training images behind the k-NN score that is logged


class DinoTrainer(LocalityTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise UserError("DINO needs a whole teacher on each process. Use `accelerate launch` with DDP, or one GPU.")
        if self.args.load_best_model_at_end:
            raise UserError("`load_best_model_at_end` does not apply to DINO, whose result is the final teacher.")
        self._teacher_updates = TeacherUpdates(self.model)
        self.add_callback(self._teacher_updates)

    def trained_part(self, model: nn.Module) -> nn.Module:
        return self.model.student

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # The prototypes wait for one epoch. A stream counts as one epoch, so there they wait for a hundredth.
        is_early = (self.state.epoch or 0) < (1 if hasattr(self.train_dataset, "__len__") else 0.01)
        loss, teacher_outputs = model(**inputs, freeze_prototypes=is_early)
        self._teacher_updates.add_teacher_outputs(teacher_outputs)
        return loss

    def make_scorer(self) -> Scorer:
        features, labels = [], []
        with evaluating(self.model), self.accelerator.autocast():
            images = Images(self.train_dataset, limit=KNN_MEMORY)
            for batch in images.batches(lambda: self.data_collator.processor, self.args.eval_batch_size):
                if None in batch.labels or self.stop_request.number:
                    return super().make_scorer()
                features.append(teacher_features(self.model, batch.pixel_values))
                labels += batch.labels
        return KnnScorer((torch.cat(features), torch.tensor(labels)))

    def write_final_model(self, folder: Path) -> None:
        if self.args.should_save:
            self.model.teacher["encoder"].save_pretrained(folder)
            self.data_collator.processor.save_pretrained(folder)

    def write_model(self, folder: Path) -> None:
        self.write_final_model(folder)
        if self.args.should_save:
            save_file(self.model.state_dict(), folder / DINO_STATE_FILE)

    def restore_model(self, checkpoint: str, model: nn.Module | None) -> None:
        self.model.load_state_dict(load_file(Path(checkpoint, DINO_STATE_FILE)))
