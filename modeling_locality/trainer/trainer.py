"""`LocalityTrainer`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..backbones.families.locality import is_ours
from ..core.attributes import replaced
from ..core.devices import evaluating
from ..core.errors import UserError
from ..core.files import LORA_STATE_FILE
from ..core.storage import Json
from ..metrics.scorer import Scorer
from ..models import LocalityImageProcessor
from ..transforms.collator import TaskCollator
from .loaders import Loader, TrainLoader, evaluation_loader, is_shareable_stream
from .locality_callback import LocalityCallback
from .lora import has_lora, merged
from .optimizers import MuonWithAdamW, OptimizerOptions, is_decayed, parameter_groups
from .publishing import PublishingTrainer
from .sharding import is_sharded, whole_model
from .time_budget import SCHEDULE_LENGTH, TimeBudget


class LocalityTrainer(PublishingTrainer):
    """A Trainer for `CutMixCollator` and `SegmentationCollator`, with the Trainer's own arguments.

    - Augmentation depends only on the seed, the epoch and the samples, so a resumed run is bit for bit the same.
    - Evaluation is never augmented, and by default it reports accuracy or mIoU, exactly across processes.
    - Checkpoints are atomic, SIGTERM and Ctrl-C save one, and a NaN loss stops the run.
    - Tokens and position tables are not decayed, and pushes carry the remote code and keep the card's own text.

    Args:
        layer_decay: Each block, from the last one down, learns at this share of the rate of the one above.
        head_learning_rate: The task head's rate.
        bias_learning_rate: The Gaussian bias's rate; its gates get ten times this.
        use_muon: Muon for the blocks' matrices and AdamW for the rest.
    """

    processing_class: LocalityImageProcessor | None
    optimizer: torch.optim.Optimizer | None
    lr_scheduler: LRScheduler | None

    def __init__(
        self,
        *args: Any,
        layer_decay: float = 1.0,
        head_learning_rate: float | None = None,
        bias_learning_rate: float | None = None,
        use_muon: bool = False,
        **kwargs: Any,
    ) -> None:
        self._optimizer_options = OptimizerOptions(
            layer_decay=layer_decay,
            head_learning_rate=head_learning_rate,
            bias_learning_rate=bias_learning_rate,
            use_muon=use_muon,
        )
        super().__init__(*args, **kwargs)
        self._train_loader: TrainLoader | None = None
        self._budget: TimeBudget | None = None
        self.last_scorer: Scorer | None = None
        self.last_scores: Json = {}  # with the lists, such as the IoU by class, that the logs leave out
        if isinstance(self.data_collator, TaskCollator):
            if self.args.label_smoothing_factor:
                raise UserError("Give `label_smoothing_factor` to the collator; the Trainer's fails on soft labels.")
            self.processing_class = self.processing_class or self.data_collator.processor
            self.callback_handler.processing_class = self.processing_class
        # The loggers must come after the callback that adds the locality figures.
        self.callback_handler.callbacks.sort(key=lambda callback: not isinstance(callback, LocalityCallback))

    def _has_own_loader(self, dataset: object) -> bool:
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        return isinstance(self.data_collator, TaskCollator) and (is_indexed or is_shareable_stream(dataset))

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._train_loader is not None:
                self._train_loader.close()

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        needs_outputs = return_outputs or self.compute_loss_func is not None
        if isinstance(self.data_collator, TaskCollator) and is_ours(self.model) and not needs_outputs:
            inputs = {**inputs, **self.data_collator.training_flags}
        return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        if not self._has_own_loader(self.train_dataset):
            return super().get_train_dataloader()
        self._train_loader = TrainLoader(self.train_dataset, self.data_collator, self.args)
        return self._train_loader

    def rest_of_epoch(self) -> Iterator:
        """Return the batches that this epoch has left, for a subclass that took the earlier ones from elsewhere."""
        loader, accumulated = self._train_loader, self.args.gradient_accumulation_steps
        assert loader is not None
        loader.close()
        loader.skip(self.state.global_step % math.ceil(len(loader) / accumulated) * accumulated)
        return iter(loader)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if not isinstance(dataloader, TrainLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if dataset is None:
            dataset = self.eval_dataset
        if self.compute_metrics is None and self._has_own_loader(dataset):
            return evaluation_loader(dataset, self.data_collator, self.args)
        with self._without_augmentation():
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        with self._without_augmentation():
            return super().get_test_dataloader(test_dataset)

    @contextmanager
    def _without_augmentation(self) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(self.data_collator, TaskCollator):
                stack.enter_context(replaced(self, "data_collator", self.data_collator.evaluation_batch))
                stack.enter_context(replaced(self.args, "remove_unused_columns", False))
            yield

    def make_scorer(self) -> Scorer:
        return self.data_collator.scorer(self.model)

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        self.callback_handler.eval_dataloader = dataloader
        model, scorer = whole_model(self.model), self.make_scorer()
        with closing(dataloader), evaluating(model), self.accelerator.autocast():
            for batch in dataloader:
                if self.stop_request.number:  # a scheduler's grace period may be shorter than an evaluation
                    break
                scorer.add(model, batch)
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if self.is_in_train:
            self.stop_if_needed()
        if self.args.world_size > 1:
            for tensor in scorer.tensors:
                total = tensor.to(self.args.device)
                dist.all_reduce(total)
                tensor.copy_(total)
            scorer.log.merge(gather_object([scorer.log]))
        self.last_scorer, scores = scorer, scorer.compute()
        self.last_scores = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        numbers = {name: value for name, value in self.last_scores.items() if isinstance(value, int | float)}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=numbers, num_samples=scores["samples"])

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if is_decayed(name, parameter)]

    def trained_part(self, model: nn.Module) -> nn.Module:
        """Return the network whose depth `layer_decay` counts."""
        return model

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args, options = self.args, self._optimizer_options
        if self.optimizer is not None or options == OptimizerOptions():
            return super().create_optimizer(model)
        model = self.model if model is None else model
        groups = parameter_groups(self.trained_part(model), args.learning_rate, args.weight_decay, options)
        optimizer_class, settings = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(args, model)
        if options.use_muon and optimizer_class is not torch.optim.AdamW:
            raise UserError(f"`use_muon` pairs Muon with AdamW, so it cannot be used with `optim: {args.optim.value}`.")
        self.optimizer = (MuonWithAdamW if options.use_muon else optimizer_class)(groups, **settings)
        return self.optimizer

    def limit_time(self, minutes: float, started: float, max_epochs: float | None = None) -> None:
        """Fit the run into `minutes` from `started`, a reading of `time.monotonic`."""
        self._budget = TimeBudget(minutes, started, lambda value: self._on_any_process(value)[0], max_epochs)
        self.add_callback(self._budget)

    def log(self, logs: Json, *args: Any, **kwargs: Any) -> None:
        if self._budget is not None and "train_samples_per_second" in logs:  # the Trainer has counted to no limit
            samples = self.get_total_train_batch_size(self.args)
            logs["train_samples_per_second"] = round(logs["train_steps_per_second"] * samples, 3)
        super().log(logs, *args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        if self._budget is None or self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, optimizer)
        warmup = self.args.warmup_steps
        with replaced(self.args, "warmup_steps", warmup if warmup < 1 else 0):
            scheduler = super().create_scheduler(SCHEDULE_LENGTH, optimizer)
        self.lr_scheduler = self._budget.timed(scheduler, warmup)
        return self.lr_scheduler

    def write_final_model(self, folder: Path) -> None:
        if not is_ours(self.model) or not (is_sharded(self.model) or has_lora(self.model)):
            super().write_model(folder)
            return
        # FSDP swaps the model's class, and the class decides which code is saved.
        model = merged(self.model) if has_lora(self.model) else whole_model(self.model)
        if self.args.should_save:
            model.save_pretrained(folder)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)

    def write_model(self, folder: Path) -> None:
        self.write_final_model(folder)
        if has_lora(self.model) and self.args.should_save:
            trained = {name: tensor.detach() for name, tensor in self.model.named_parameters() if tensor.requires_grad}
            save_file(trained, folder / LORA_STATE_FILE)

    def restore_model(self, checkpoint: str, model: nn.Module | None) -> None:
        if has_lora(self.model):  # the frozen weights are the source's, which the run has loaded again
            self.model.load_state_dict(load_file(Path(checkpoint, LORA_STATE_FILE)), strict=False)
        else:
            super().restore_model(checkpoint, model)

    def restore_best_model(self) -> None:
        if has_lora(self.model):
            self.restore_model(self.state.best_model_checkpoint, None)
        else:
            super().restore_best_model()
