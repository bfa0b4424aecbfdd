"""`LocalityTrainer`."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.trainer_utils import EvalLoopOutput, HubStrategy

from ..conversion.pretrained import is_ours
from ..data.cutmix import CutMixCollator
from ..data.mask_collator import MaskCollator
from ..errors import RunError, UserError
from ..hub.card import write_card
from ..hub.push import hub_errors, push_folder
from ..inference.devices import evaluating
from ..inference.scoring import ClassificationScorer, Scorer, SegmentationScorer
from .callback import LocalityCallback
from .loaders import Loader, TrainLoader, evaluation_loader, is_shareable_stream
from .optimizers import MuonWithAdamW, OptimizerOptions, is_decayed, parameter_groups
from .sharding import is_sharded, plain_copy, whole_model
from .surviving import SurvivingTrainer

logger = logging.getLogger(__name__)


class LocalityTrainer(SurvivingTrainer):
    """A Trainer for `CutMixCollator`, with the Trainer's own arguments.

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

    _seeded_collators: Any = (CutMixCollator, MaskCollator)
    data_collator: Any
    processing_class: Any
    control: Any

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
        self._last_scores: dict[str, Any] = {}
        if isinstance(self.data_collator, self._seeded_collators):
            if self.args.label_smoothing_factor:
                raise UserError("Give `label_smoothing_factor` to the collator; the Trainer's fails on soft labels.")
            self.processing_class = self.processing_class or self.data_collator.processor
            self.callback_handler.processing_class = self.processing_class
        # The loggers must come after the callback that adds the locality figures.
        self.callback_handler.callbacks.sort(key=lambda callback: not isinstance(callback, LocalityCallback))

    def _loads(self, dataset: Any) -> bool:
        is_usable = is_shareable_stream(dataset) or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))
        return is_usable and isinstance(self.data_collator, self._seeded_collators)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._train_loader is not None:
                self._train_loader.close()

    def get_train_dataloader(self) -> Any:
        if not self._loads(self.train_dataset):
            return super().get_train_dataloader()
        self._train_loader = TrainLoader(self.train_dataset, self.data_collator, self.args)
        return self._train_loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, TrainLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        collator, strips = self.data_collator, self.args.remove_unused_columns
        if description == "Training" or not isinstance(collator, self._seeded_collators):
            return super()._get_dataloader(dataset, description, *args, **kwargs)
        if description == "Evaluation" and self.compute_metrics is None and self._loads(dataset):
            batch_size = 1 if isinstance(collator, MaskCollator) else self.args.eval_batch_size
            return evaluation_loader(dataset, collator.evaluation_batch, self.args, batch_size)
        self.data_collator, self.args.remove_unused_columns = collator.evaluation_batch, False
        try:
            return super()._get_dataloader(dataset, description, *args, **kwargs)
        finally:
            self.data_collator, self.args.remove_unused_columns = collator, strips

    def _make_scorer(self) -> Scorer:
        if isinstance(self.data_collator, MaskCollator):
            return SegmentationScorer(self.processing_class, self.model.config.num_labels)
        return ClassificationScorer()

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        self.callback_handler.eval_dataloader = dataloader
        model, scorer = whole_model(self.model), self._make_scorer()
        try:
            with evaluating(model), self.accelerator.autocast():
                for batch in dataloader:
                    if self._stop.number:  # a scheduler's grace period may be shorter than an evaluation
                        break
                    scorer.add(model, batch)
                    self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        finally:
            dataloader.close()
        if self.is_in_train:
            self._stop_if_needed()
        for tensor in scorer.tensors if self.args.world_size > 1 else ():
            dist.all_reduce(total := tensor.to(self.args.device))
            tensor.copy_(total)
        scores = scorer.compute()
        self._last_scores = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        numbers = {name: value for name, value in self._last_scores.items() if not isinstance(value, list)}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=numbers, num_samples=scores["samples"])

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if is_decayed(name, parameter)]

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        args, options = self.args, self._optimizer_options
        if self.optimizer is not None or options == OptimizerOptions():
            return super().create_optimizer(model)
        model = self.model if model is None else model
        groups = parameter_groups(model, args.learning_rate, args.weight_decay, options)
        optimizer_class, settings = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(args, model)
        if options.use_muon and optimizer_class is not torch.optim.AdamW:
            raise UserError(f"`use_muon` pairs Muon with AdamW, so it cannot be used with `optim: {args.optim.value}`.")
        self.optimizer: Any = (MuonWithAdamW if options.use_muon else optimizer_class)(groups, **settings)
        return self.optimizer

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not is_sharded(self.model) or state_dict is None:
            super()._save(output_dir, state_dict)
        elif self.args.should_save:  # FSDP swaps the model's class, and the class decides which code is saved
            plain_copy(self.model, state_dict).save_pretrained(output_dir or self.args.output_dir)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(output_dir or self.args.output_dir)

    def _save_final_model(self) -> None:
        self.save_model(_internal_call=True)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        with hub_errors(self.args.hub_model_id or "the Hub"):
            super().init_hf_repo(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the card of the model saved in `output_dir`, keeping whatever the user added to it."""
        if not is_ours(self.model):
            super().create_model_card(*args, **kwargs)
        elif self.is_world_process_zero():
            write_card(Path(self.args.output_dir), results=self._latest_results(), license=kwargs.get("license"))

    def _push(self, folder: Path, **options: Any) -> Any:
        args = self.args
        defaults = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
        given = {name: value for name, value in options.items() if value is not None}
        return push_folder(folder, args.hub_model_id or Path(args.output_dir).resolve().name, **(defaults | given))

    def _push_checkpoint(self, checkpoint: Path) -> None:
        strategy = self.args.hub_strategy
        if not is_ours(self.model):
            super()._push_checkpoint(checkpoint)
        elif self.is_world_process_zero() and strategy != HubStrategy.END:
            folders = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
            message = f"Training in progress, step {self.state.global_step}"
            try:
                self._push(checkpoint, message=message, state_folder=folders.get(strategy))
            except RunError as error:
                logger.warning(f"{error}\nTraining goes on.")

    def push_to_hub(self, commit_message: str | None = "End of training", blocking: bool = True, **kwargs: Any) -> Any:
        """Save the model and upload it with its processor, remote code and card. It waits for the upload."""
        if not is_ours(self.model):
            return super().push_to_hub(commit_message, blocking, **kwargs)
        self._save_final_model()
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**kwargs)
        options = {name: kwargs.get(name) for name in ("token", "revision", "private")}
        return self._push(Path(self.args.output_dir), message=commit_message, results=self._latest_results(), **options)

    def _latest_results(self) -> dict[str, Any]:
        """The last evaluation, if it was of the present weights."""
        latest: dict[str, Any] = next(
            (entry for entry in reversed(self.state.log_history) if "eval_runtime" in entry), {}
        )
        return latest if latest.get("step") == self.state.global_step else {}
