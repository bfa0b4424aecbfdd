"""Each argument gives `LocalityTrainer` the stock Trainer's result, or is refused by name."""

import copy
import dataclasses
import inspect
import os
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, default_data_collator

from modeling_locality import CutMixCollator, LocalityTrainer, SegmentationCollator
from modeling_locality.core.errors import UserError
from modeling_locality.training.checkpoints import list_checkpoints, step_of
from tests.support.models import SEGMENTER, SIZES, tiny

PIXELS = torch.randn(10, 3, 16, 16, generator=torch.Generator().manual_seed(0))
ROWS = [{"pixel_values": image, "labels": index % 3} for index, image in enumerate(PIXELS)]
# The two Trainers shuffle and augment by different random numbers, so these runs do neither.
BASE = {
    "train_sampling_strategy": "sequential",
    "use_cpu": True,
    "disable_tqdm": True,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "per_device_train_batch_size": 4,
}
SAME = [
    {"max_steps": 5, "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.001}},
    {"warmup_steps": 0.3, "adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "max_grad_norm": 0.1},
    {"num_train_epochs": 1.5, "optim": "sgd", "optim_args": "momentum=0.9", "seed": 1, "data_seed": 2},
    {"gradient_accumulation_steps": 2, "average_tokens_across_devices": False, "per_device_eval_batch_size": 3},
    {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"},
    {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1},
    {"save_strategy": "best", "metric_for_best_model": "loss", "save_only_model": True},
    {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch", "save_total_limit": 1},
    {"eval_delay": 3, "logging_first_step": True, "logging_nan_inf_filter": False, "save_on_each_node": True},
    {"eval_on_start": True, "prediction_loss_only": True, "label_names": ["labels"]},
    {"eval_do_concat_batches": False, "eval_accumulation_steps": 1, "eval_use_gather_object": True},
    {"include_for_metrics": ["loss"], "batch_eval_metrics": True, "include_num_input_tokens_seen": "all"},
    {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}},
    {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 1},
    {"dataloader_in_order": False, "dataloader_pin_memory": False, "remove_unused_columns": False},
    {"accelerator_config": {"split_batches": True}, "torch_empty_cache_steps": 1, "use_cache": True},
    {"bf16": True},
    {"bf16_full_eval": True},
    {"fp16_full_eval": True},
]
REFUSED = {
    "auto_find_batch_size": True,
    "enable_jit_checkpoint": True,
    "label_names": ["masks"],
    "label_smoothing_factor": 0.1,
    "train_sampling_strategy": "group_by_length",
}
# Names, or their beginnings, for what only the Trainer's own code reads or other tests cover.
ELSEWHERE = (
    *("output_dir", "push_to_hub", "hub_", "ddp_", "fsdp", "deepspeed", "parallelism_config", "local_rank", "fp16"),
    *("tf32", "torch_compile", "gradient_checkpointing", "use_liger_kernel", "liger_", "neftune_", "optim_target"),
    *("log_", "report_to", "run_name", "project", "trackio_", "debug", "skip_memory_metrics", "do_", "resume_from"),
    *("full_determinism", "length_column_name", "dataloader_multiprocessing_context"),
    *("weight_decay", "dataloader_drop_last", "ignore_data_skip", "restore_callback_states"),  # these are tested below
)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr("os.environ", os.environ.copy())  # the Trainer passes some fields on in variables


def make(trainer_class, folder, model, fields=None, collator=None, rows=ROWS, **options):
    args = TrainingArguments(folder, **BASE | (fields or {}))
    collator = collator or CutMixCollator(cutmix_alpha=0)
    trainer = trainer_class(copy.deepcopy(model), args, collator, rows, rows, **options)
    if hasattr(collator, "attach"):
        collator.attach(trainer)
    return trainer


def outcome(trainer, *args):
    trainer.train(*args)
    trainer.evaluate()
    names = ("loss", "learning_rate", "eval_loss", "eval_hits", "epoch", "step", "num_input_tokens_seen")
    return {
        "log": [{name: entry[name] for name in names if name in entry} for entry in trainer.state.log_history],
        "weights": trainer.model.state_dict(),
        "checkpoints": [step_of(path) for path in list_checkpoints(Path(trainer.args.output_dir))],
    }


def assert_same(tmp_path, model, fields=None, tolerance=1e-5, **options):
    results = [
        outcome(make(kind, tmp_path / kind.__name__, model, fields, **options)) for kind in (Trainer, LocalityTrainer)
    ]
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)


def test_no_argument_is_left_out():
    tried = {*BASE, *REFUSED, *(name for fields in SAME for name in fields)}
    names = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    assert [name for name in names if name not in tried and not name.startswith(ELSEWHERE)] == []
    assert list(inspect.signature(Trainer).parameters)[-1] == "preprocess_logits_for_metrics"


@pytest.mark.parametrize("fields", SAME, ids=lambda fields: next(iter(fields)))
def test_the_same_result(tmp_path, fields):
    if "activation_checkpointing" in fields and not hasattr(TrainingArguments, "activation_checkpointing"):
        pytest.skip("This version of transformers has no such argument.")
    is_rounded = any("16" in name for name in fields)  # the stock Trainer also rounds the loss
    assert_same(tmp_path, tiny(), fields, tolerance=1e-2 if is_rounded else 1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(tmp_path, name):
    with pytest.raises(UserError, match=name):
        make(LocalityTrainer, tmp_path, tiny(), {name: REFUSED[name]})


def doubled_loss(outputs, labels, num_items_in_batch=None):
    return 2 * F.cross_entropy(outputs.logits, labels)


def hits(prediction):
    return {"hits": int((prediction.predictions == prediction.label_ids).sum())}


@pytest.mark.parametrize(
    "options",
    [
        {"compute_loss_func": doubled_loss},
        {"compute_metrics": hits, "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(1)},
        {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_trainers_own_arguments(tmp_path, options):
    assert_same(tmp_path, tiny(), **options)


def test_model_init(tmp_path):
    assert_same(tmp_path, None, model_init=lambda: tiny())


def test_a_segmenters_own_loss_is_evaluated(tmp_path):
    rows = [{"pixel_values": image, "mask": (image[0] > 0).long()} for image in PIXELS]
    assert_same(tmp_path, tiny(SEGMENTER), collator=SegmentationCollator(), rows=rows, compute_loss_func=doubled_loss)


def test_a_subclasss_loss_is_evaluated_beside_our_scores(tmp_path):
    class Doubling(LocalityTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(inputs["pixel_values"])
            return (doubled_loss(outputs, inputs["labels"]), outputs)

    model = tiny()
    logits, labels = model(PIXELS).logits, torch.arange(10) % 3
    metrics = make(Doubling, tmp_path, model).evaluate()
    assert metrics["eval_loss"] == pytest.approx(2 * F.cross_entropy(logits, labels).item())
    assert metrics["eval_accuracy"] == (logits.argmax(1) == labels).sum().item() / 10


def test_a_regressor_is_evaluated_by_its_loss(tmp_path):
    assert_same(tmp_path, tiny(num_labels=1), rows=[row | {"labels": float(row["labels"])} for row in ROWS])


def test_another_collator_gets_the_same_shuffling_and_dropout(tmp_path):
    fields = {"train_sampling_strategy": "random", "dataloader_drop_last": True}
    assert_same(tmp_path, tiny(hidden_dropout_prob=0.3), fields, collator=default_data_collator)


def test_drop_last_leaves_out_training_rows_only(tmp_path):
    trainer = make(LocalityTrainer, tmp_path, tiny(), {"dataloader_drop_last": True})
    assert (trainer.train().global_step, trainer.evaluate()["eval_samples"]) == (4, 10)


@pytest.mark.parametrize("fields", [{}, {"ignore_data_skip": True}, {"restore_callback_states_from_checkpoint": True}])
def test_a_stock_checkpoint_resumes_as_under_the_stock_trainer(tmp_path, caplog, fields):
    model = tiny()
    results = []
    for trainer_class in (Trainer, LocalityTrainer):
        folder = tmp_path / trainer_class.__name__
        make(Trainer, folder, model, {"max_steps": 2, "weight_decay": 0.5}).train()
        for steps in (4, 6):  # the second time, it resumes from its own checkpoint
            later = fields | {"max_steps": steps, "weight_decay": 0.5}
            results.append(outcome(make(trainer_class, folder, tiny(), later), True))
    torch.testing.assert_close(results[2:], results[:2], atol=1e-5, rtol=0)
    assert "incomplete" not in caplog.text


def test_a_stock_checkpoint_that_was_cut_short_is_named_and_not_overwritten(tmp_path):
    make(Trainer, tmp_path, tiny(), {"max_steps": 4}).train()
    (tmp_path / "checkpoint-4/trainer_state.json").write_text("{")
    with pytest.raises(UserError, match="checkpoint-4"):
        make(LocalityTrainer, tmp_path, tiny(), {"max_steps": 4}).train(True)


def test_a_stock_vit_resumes_with_all_its_weights(tmp_path):
    config = ViTConfig(num_labels=3, intermediate_size=16, **SIZES)
    whole = outcome(make(LocalityTrainer, tmp_path / "whole", ViTForImageClassification(config)))
    trainer = make(LocalityTrainer, tmp_path / "resumed", ViTForImageClassification(config))
    torch.testing.assert_close(outcome(trainer, str(tmp_path / "whole/checkpoint-2"))["weights"], whole["weights"])


def test_our_optimizer_options_never_go_unused(tmp_path):
    model = tiny()
    with pytest.raises(UserError, match="`optimizers`"):
        make(LocalityTrainer, tmp_path, model, optimizers=(torch.optim.SGD(model.parameters()), None), layer_decay=0.5)
    options = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.3}), "head_learning_rate": 0.7}
    optimizer = make(LocalityTrainer, tmp_path, model, **options).create_optimizer()
    assert {group["lr"] for group in optimizer.param_groups} == {0.3, 0.7}
