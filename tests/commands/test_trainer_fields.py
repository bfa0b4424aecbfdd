"""Every field of `TrainingArguments` works, or is refused with its cause before the first step."""

import dataclasses
import os

import pytest
import torch
from transformers import SchedulerType, TrainingArguments
from transformers.training_args import OptimizerNames

from modeling_locality.commands.cli import main
from tests.support.files import class_folders, read_json, write_recipe

# A switch is tried the other way round. For all other fields:
VALUES = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), "2"),
    **dict.fromkeys(("num_train_epochs", "max_steps", "warmup_steps", "max_grad_norm", "seed", "data_seed"), "2"),
    **dict.fromkeys(("logging_steps", "eval_steps", "save_steps", "eval_delay", "save_total_limit"), "1"),
    **dict.fromkeys(("torch_empty_cache_steps", "eval_accumulation_steps", "dataloader_num_workers"), "1"),
    **dict.fromkeys(("dataloader_prefetch_factor", "ddp_bucket_cap_mb", "ddp_timeout", "local_rank"), "1"),
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_epsilon", "label_smoothing_factor"), "0.1"),
    **dict.fromkeys(("run_name", "project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"), "x"),
    **dict.fromkeys(("hub_token", "hub_model_id", "hub_revision", "length_column_name", "label_names"), "x"),
    **dict.fromkeys(("resume_from_checkpoint", "optim_target_modules", "parallelism_config"), "x"),
    **dict.fromkeys(("log_level", "log_level_replica"), "passive|loud"),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), "0.5|2"),
    **dict.fromkeys(("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"), "{use_reentrant: false}"),
    **dict.fromkeys(("deepspeed", "fsdp_config", "liger_kernel_config"), "{x: 1}|missing.json"),
    "accelerator_config": "{even_batches: false}|{split_batches: true}|{x: 1}",
    "lr_scheduler_type": "|".join(kind.value for kind in SchedulerType),
    "lr_scheduler_kwargs": "{x: 1}|x",
    "optim": "|".join(name.value for name in OptimizerNames),
    "optim_args": "x=1|x",
    "neftune_noise_alpha": "5",
    "torch_compile_backend": "x",
    "torch_compile_mode": "x",
    "logging_strategy": "no|epoch",
    "eval_strategy": "no|steps",
    "save_strategy": "no|steps|best",
    "hub_strategy": "end|x",
    "report_to": "none|all|wandb|tensorboard|x",
    "include_num_input_tokens_seen": "all|non_padding",
    "include_for_metrics": "loss",
    "metric_for_best_model": "accuracy|eval_loss|top5_accuracy|min_mad|x",
    "dataloader_multiprocessing_context": "fork|x",
    "train_sampling_strategy": "sequential|group_by_length",
    "ddp_backend": "gloo|x",
    "fsdp": "full_shard",
    "debug": "underflow_overflow|x",
}
# These have tests of their own, or change the whole process.
ELSEWHERE = {"output_dir", "push_to_hub", "torch_compile", "full_determinism"}
FIELDS = [
    field
    for field in dataclasses.fields(TrainingArguments)
    if field.init and not field.name.startswith("_") and field.name not in ELSEWHERE
]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    root = tmp_path_factory.mktemp("fields")
    return ["train", str(write_recipe(root)), "--data", str(class_folders(root / "data", train=6, test=3))]


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.name)
def test_a_field_works_or_is_refused_at_once(command, tmp_path, capsys, monkeypatch, field):
    monkeypatch.setattr("os.environ", os.environ.copy())  # the Trainer passes some fields on in variables
    monkeypatch.chdir(tmp_path)
    assert field.name in VALUES or "bool" in str(field.type), "a new field needs a value to try"
    for index, value in enumerate(VALUES.get(field.name, str(not field.default)).split("|")):
        status = main([*command, "--num_train_epochs", "1", f"--{field.name}", value, "--output_dir", str(index)])
        printed = "".join(capsys.readouterr())
        assert status in (0, 2), printed
        assert (tmp_path / f"{index}/all_results.json").exists() == (status == 0)
        assert (tmp_path / f"{index}/run.json").exists() == (status == 0), printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_steps 0", "at least 1"),
        ("--report_to comet_ml", "not installed"),
        ("--auto_find_batch_size", "gradient_accumulation_steps"),
        ("--metric_for_best_model f1", "one of accuracy, loss"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("--lr_scheduler_type greedy --eval_strategy no", "eval"),
    ],
)
def test_a_refusal_names_its_cause(cli, command, tmp_path, flags, message):
    assert message in cli(*command, *flags.split(), "--output_dir", tmp_path, status=2)


def test_no_logger_can_be_asked_for(cli, command, tmp_path):
    assert "Model:" in cli(*command, "--report_to", "none", "--output_dir", tmp_path)


def test_a_plateau_scheduler_watches_the_tasks_score_rise(cli, command, tmp_path):
    cli(*command, "--lr_scheduler_type", "reduce_lr_on_plateau", "--output_dir", tmp_path)
    state = torch.load(tmp_path / "checkpoint-4/scheduler.pt")
    log = read_json(tmp_path / "trainer_state.json")["log_history"]
    assert (state["mode"], state["best"]) == ("max", max(entry.get("eval_accuracy", 0) for entry in log))


def test_an_interval_brings_its_strategy(cli, command, tmp_path):
    cli(*command, "--save_steps", 3, "--eval_steps", 1, "--output_dir", tmp_path)
    log = read_json(tmp_path / "trainer_state.json")["log_history"]
    assert [entry["step"] for entry in log if "eval_loss" in entry] == [1, 2, 3, 4]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    assert "has no effect" in cli(*command, "--save_steps", 3, "--save_strategy", "no", "--output_dir", tmp_path)
