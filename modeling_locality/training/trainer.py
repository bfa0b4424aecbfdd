"""`LocalityTrainer`."""

import inspect
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from huggingface_hub import CommitInfo
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedModel, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..analysis.protocols.scorers import has_scorer, scorer_for
from ..backbones.families.locality import is_ours
from ..core.compat import replaced
from ..core.errors import UserError
from ..core.files import CHECKPOINT_PREFIX, LORA_STATE_FILE
from ..metrics.scorer import Scorer
from ..models import LocalityImageProcessor, SegmentationModel
from ..reports.card import CardSection, write_card
from ..transforms.collator import TaskCollator, collating, countable, has_users_loss
from ..transforms.processors import from_transformers_processor
from ..transforms.randomness import sample_seeds
from .checkpoints import CheckpointRules, first_group_size, last_complete_checkpoint, save_atomically
from .compat import TrainerWithHooks, latest_results
from .hub.upload import open_repo
from .loaders import EvalLoader, TrainLoader, is_shareable_stream
from .lora import has_lora, merged
from .optimizers import MuonWithAdamW, OptimizerOptions, is_decayed, parameter_groups
from .parallel import AutocastDataParallel, is_sharded, max_over_processes, whole_model, will_shard
from .publishing import CheckpointPusher, card_metadata, push_with_arguments, repo_name, section_for
from .stopping import SafeStop, handling_stop_signals
from .time_budget import SCHEDULE_LENGTH, TimeBudget

_OPTIMIZER_OPTIONS = "`layer_decay`, `head_learning_rate`, `bias_learning_rate` and `use_muon`"
_NEEDS_STOCK_LOADER = "LocalityTrainer loads the batches of our collators itself. Use the stock Trainer with `attach`."


class LocalityTrainer(TrainerWithHooks):
    """A Trainer for `CutMixCollator` and `SegmentationCollator`.

    It takes the Trainer's arguments, and refuses by name the few that it cannot honour. It differs in these ways:

    - Augmentation depends only on the seed, the epoch and the samples, so a resumed run is bit for bit the same.
    - Evaluation is never augmented. By default it reports accuracy or mIoU of every row, exactly across processes.
    - Checkpoints are atomic, SIGTERM and Ctrl-C save one, and a NaN loss stops the run.
    - Tokens and position tables get no weight decay.
    - A push includes the remote code, and keeps what you wrote in the model card.

    Args:
        layer_decay: Each block, from the last one down, learns at this share of the rate of the one above.
        head_learning_rate: The task head's learning rate.
        bias_learning_rate: The Gaussian bias's learning rate. Its gates get ten times this.
        use_muon: Train the blocks' matrices with Muon, and the rest with AdamW.
    """

    processing_class: LocalityImageProcessor | None
    optimizer: torch.optim.Optimizer | None
    lr_scheduler: LRScheduler | None

    collates_by_split = True  # so `TaskCollator.attach` has nothing to add
    card_section: CardSection | None = None  # the task's part of the model card, which a run sets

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
        self.last_scorer: Scorer | None = None
        self.last_scores: dict[str, Any] = {}  # with the lists, such as the IoU by class, that the logs leave out
        self.safe_stop = SafeStop(self)
        self._train_loader: TrainLoader | None = None
        self._pusher = CheckpointPusher()
        self._checkpoint_to_resume: str | None = None
        self._require_supported_arguments()
        if isinstance(self.data_collator, TaskCollator):
            self.data_collator.configure(self)
        elif self.processing_class is not None and isinstance(self.model, SegmentationModel):
            self.processing_class = from_transformers_processor(self.processing_class).without_crop()
        self.budget = next((each for each in self.callback_handler.callbacks if isinstance(each, TimeBudget)), None)
        self.add_callback(CheckpointRules())
        self.add_callback(self.safe_stop)

    def _require_supported_arguments(self) -> None:
        args = self.args
        if args.enable_jit_checkpoint:
            raise UserError("Leave out `enable_jit_checkpoint`. SIGTERM saves a checkpoint without it.")
        if self.optimizer is not None and self._optimizer_options != OptimizerOptions():
            raise UserError(f"`optimizers` would leave {_OPTIMIZER_OPTIONS} without effect. Give only one of the two.")
        is_given = {
            "auto_find_batch_size": args.auto_find_batch_size,
            "train_sampling_strategy": args.train_sampling_strategy not in ("random", "sequential"),
            "split_batches": args.accelerator_config.split_batches and args.world_size > 1,
            "parallelism_config": args.parallelism_config is not None,
            "label_names": args.label_names not in (None, ["labels"]),
        }
        for name in is_given:
            if is_given[name] and isinstance(self.data_collator, TaskCollator):
                raise UserError(f"This `{name}` is not supported. {_NEEDS_STOCK_LOADER}")

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint=True` takes the last complete checkpoint, or starts afresh without one."""
        if resume_from_checkpoint is True:
            checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
            resume_from_checkpoint = str(checkpoint) if checkpoint else None
        self._checkpoint_to_resume = resume_from_checkpoint or None
        try:
            with handling_stop_signals(self.safe_stop.handle_signal):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.is_in_train = False
            self.safe_stop.signal_number = 0
            if self._train_loader is not None:
                self._train_loader.close()

    def _has_own_loader(self, dataset: object) -> bool:
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        return isinstance(self.data_collator, TaskCollator) and (is_indexed or is_shareable_stream(dataset))

    def get_train_dataloader(self) -> DataLoader:
        if not self._has_own_loader(self.train_dataset):
            with collating(self, training=True):
                return super().get_train_dataloader()
        self._train_loader = TrainLoader(self.train_dataset, self.data_collator.training_batch, self.args)
        return self._train_loader

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if not isinstance(dataloader, TrainLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    @property
    def seeds_each_step(self) -> bool:
        return self._has_own_loader(self.train_dataset)

    def get_batch_samples(
        self, epoch_iterator: Iterator, *args: Any, **kwargs: Any
    ) -> tuple[list, Tensor | int | None]:
        if self.seeds_each_step:  # so dropout and stochastic depth depend only on the step and the rank
            [seed] = sample_seeds((self.args.seed, self.args.process_index), [self.state.global_step])
            set_seed(seed % 2**32)
        return super().get_batch_samples(countable(self, epoch_iterator), *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.safe_stop.has_diverged |= ~loss.isfinite()
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if type(model) is nn.DataParallel:
            model = AutocastDataParallel(model.module, self.accelerator.autocast)
        if isinstance(self.data_collator, TaskCollator) and is_ours(self.model) and not return_outputs:
            inputs = {**inputs, **self.data_collator.training_flags}
        return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Count nothing for a step on cached features. The Trainer's estimate is for the whole model, and is slow."""
        return 0 if "feature_maps" in inputs else super().floating_point_ops(inputs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.budget is not None and "train_runtime" in logs:
            # transformers 5.17 takes these rates from `max_steps`, which a time budget does not reach.
            rate = (self.state.global_step - self.budget.first_step) / max(logs["train_runtime"], 1e-4)
            logs["train_steps_per_second"] = round(rate, 3)
            logs["train_samples_per_second"] = round(rate * self.get_total_train_batch_size(self.args), 3)
        super().log(logs, *args, **kwargs)

    # The optimizer and its schedule

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        ours = [name for name, parameter in model.named_parameters() if is_decayed(name, parameter)]
        stock = super().get_decay_parameter_names(model)
        # A run that the stock Trainer began keeps its groups, or else its optimizer's state would not load.
        num_stock = sum(parameter.requires_grad and name in stock for name, parameter in model.named_parameters())
        return stock if num_stock == first_group_size(self._checkpoint_to_resume) else ours

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args = self.args
        options = self._optimizer_options
        if self.optimizer is not None or options == OptimizerOptions():
            return super().create_optimizer(model)
        if model is None:
            model = self.model
        optimizer_class, settings = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(args, model)
        has_own_groups = settings.keys() & {"params", "model", "optimizer_dict"}
        if has_own_groups or not issubclass(optimizer_class, torch.optim.Optimizer):
            raise UserError(f"This `optim` groups the parameters itself, so it cannot take {_OPTIMIZER_OPTIONS}.")
        groups = parameter_groups(model, settings.get("lr", args.learning_rate), args.weight_decay, options)
        if options.use_muon:
            if optimizer_class is not torch.optim.AdamW:
                raise UserError(f"`use_muon` needs AdamW, so it cannot be used with `optim: {args.optim.value}`.")
            optimizer_class = MuonWithAdamW
        self.optimizer = optimizer_class(groups, **settings)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        if self.budget is None or self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, optimizer)
        warmup = self.args.warmup_steps  # a share of the time if below 1, and otherwise a number of steps
        with replaced(self.args, "warmup_steps", warmup if warmup < 1 else 0):
            scheduler = super().create_scheduler(SCHEDULE_LENGTH, optimizer)
        self.lr_scheduler = self.budget.follow_clock(scheduler, warmup)
        return self.lr_scheduler

    # Evaluation

    @property
    def _limits_evaluation(self) -> bool:
        """Whether a time budget may cut this evaluation short. A score that steers training needs every image."""
        return self.budget is not None and self.is_in_train and self.args.metric_for_best_model is None

    def cut_evaluations_short(self) -> bool:
        """Say whether a time budget made the evaluations during training score only a subset."""
        is_cut = self.budget is not None and self.budget.usage.eval_batches is not None
        return bool(max_over_processes(self.args, is_cut))

    @property
    def _has_scorer(self) -> bool:
        """Whether evaluation reports our scores. Otherwise the Trainer's own loop runs."""
        is_wanted = self.compute_metrics is None and not self.args.prediction_loss_only
        return is_wanted and has_scorer(self.data_collator, self.model)

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if self._has_scorer and self._has_own_loader(dataset):
            return EvalLoader(dataset, self.data_collator, self.args, shuffle=self._limits_evaluation)
        with collating(self, training=False):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        with collating(self, training=False):
            return super().get_test_dataloader(test_dataset)

    def make_scorer(self) -> Scorer:
        return scorer_for(self.data_collator, self.model)

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        if not isinstance(dataloader, EvalLoader):
            return super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        users_loss = {}
        if has_users_loss(self):  # It may be any function of a whole batch, so the Trainer computes it in its own pass.
            loader = self.get_test_dataloader(dataloader.whole_dataset)
            output = super().evaluation_loop(loader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
            users_loss["loss"] = output.metrics[f"{metric_key_prefix}_loss"]
        self.callback_handler.eval_dataloader = dataloader
        if not self.is_in_train and (self.args.fp16_full_eval or self.args.bf16_full_eval):
            self.model.to(self.args.device, torch.float16 if self.args.fp16_full_eval else torch.bfloat16)
        if self.optimizer is not None and hasattr(self.optimizer, "eval"):  # schedule-free ones average the weights
            self.optimizer.eval()
        model = whole_model(self.model).eval()
        scorer = self.make_scorer()
        batches: Iterable = dataloader
        if self.budget is not None and self._limits_evaluation:
            batches = self.budget.limit_batches(dataloader)
        with closing(dataloader), torch.no_grad(), self.accelerator.autocast():
            for batch in batches:
                if self.safe_stop.signal_number:  # a job scheduler's grace period may be shorter than an evaluation
                    break
                scorer.add(model, batch)
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if self.is_in_train:
            self.safe_stop.stop_if_needed(self.args, self.state)
        if self.args.world_size > 1:
            for tensor in scorer.tensors:
                total = tensor.to(self.args.device)
                dist.all_reduce(total)
                tensor.copy_(total)
            scorer.log.merge(gather_object([scorer.log]))
        scores = scorer.compute() | users_loss
        self.last_scorer = scorer
        self.last_scores = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        numbers = {name: value for name, value in self.last_scores.items() if isinstance(value, int | float)}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=numbers, num_samples=scores["samples"])

    # Saving and loading

    def model_to_save(self) -> PreTrainedModel | None:
        """Return a plain model to save in place of the one in training, or None if that one can be saved as it is."""
        if has_lora(self.model):
            return merged(self.model)
        if is_ours(self.model) and is_sharded(self.model):
            return whole_model(self.model)  # FSDP swaps the model's class, and the class decides which code is saved
        return None

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the model so that `from_pretrained` loads it. With `push_to_hub`, a user's call also pushes it."""
        model = self.model_to_save()
        if model is None:
            super().save_model(output_dir, _internal_call=True)
        elif self.args.should_save:
            model.save_pretrained(output_dir or self.args.output_dir)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_trained_weights(self, checkpoint: Path) -> None:
        """Add to a checkpoint the weights that resuming needs and that the saved model lacks."""
        if has_lora(self.model):
            trained = {name: tensor.detach() for name, tensor in self.model.named_parameters() if tensor.requires_grad}
            save_file(trained, checkpoint / LORA_STATE_FILE)

    def load_trained_weights(self, checkpoint: Path) -> bool:
        if has_lora(self.model):  # its frozen weights are those of the source model, which the run has loaded again
            self.model.load_state_dict(load_file(checkpoint / LORA_STATE_FILE), strict=False)
            return True
        is_stock = type(self.model).__module__.startswith("transformers.") and not hasattr(self.model, "peft_config")
        if is_stock and not will_shard(self.args):
            # transformers renames a ViT's tensors as it saves them, and the Trainer would then skip them.
            self.model.load_state_dict(type(self.model).from_pretrained(checkpoint).state_dict())
            return True
        return False

    def save_checkpoint(self, folder: Path) -> None:
        def write(stage: Path) -> None:
            self.write_stock_checkpoint(stage)
            if self.args.should_save:
                self.save_trained_weights(stage / f"{CHECKPOINT_PREFIX}{self.state.global_step}")

        checkpoint = save_atomically(self.args, self.state, folder, write)
        if not self.args.push_to_hub or self.safe_stop.signal_number:
            return
        if not self._saves_our_model:
            self.push_stock_checkpoint(checkpoint)
        elif self.is_world_process_zero():
            self._pusher.push(self, checkpoint, self._card)

    # The Hub. A model that is not ours keeps the Trainer's own card and upload.

    @property
    def _saves_our_model(self) -> bool:
        return is_ours(self.model) and not hasattr(self.model, "peft_config")  # peft saves only its adapter

    @property
    def _card(self) -> CardSection:
        return self.card_section or section_for(self)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if private is None:
            private = self.args.hub_private_repo
        if self.is_world_process_zero():
            self.hub_model_id = open_repo(
                repo_name(self.args), private, token or self.args.hub_token, self.args.hub_revision
            )
            self.push_in_progress = None

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the card of the model saved in `output_dir`, keeping whatever the user added to it."""
        if not self._saves_our_model:
            super().create_model_card(*args, **kwargs)
        elif self.is_world_process_zero():
            given = inspect.signature(super().create_model_card).bind(*args, **kwargs).arguments
            results = latest_results(self.state)
            write_card(Path(self.args.output_dir), self._card, results=results, metadata=card_metadata(given))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model and upload it with its processor, remote code and card. The arguments are the Trainer's."""
        if not self._saves_our_model:
            return super().push_to_hub(commit_message, blocking, token, revision, **kwargs)
        self._pusher.wait()
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        options = {"token": token, "revision": revision, "private": kwargs.pop("private", None)}
        options |= {"message": commit_message, "results": latest_results(self.state)}
        self.create_model_card(**kwargs)
        push = partial(push_with_arguments, self.args, Path(self.args.output_dir), self._card, **options)
        return push() if blocking else self._pusher.start(push)
