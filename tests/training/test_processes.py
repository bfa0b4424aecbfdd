"""Real processes: two ranks, and kills."""

import os
import random
import signal
import subprocess
import time

import pytest

from tests.support.files import TINY_DINO, class_folders, mask_folders, noise, read_json, write_parquet, write_recipe
from tests.support.models import assert_same_weights
from tests.support.processes import ROOT, launch_two, run, train_command

pytestmark = pytest.mark.slow
SGD = ("--optim", "sgd", "--flip_prob", 0, "--use_gaussian_bias", "--locality_images", 21)


@pytest.mark.parametrize("task", ["classification", "segmentation", "dino"])
def test_two_processes_match_one(cli, tmp_path, task):
    if task == "classification":
        flags = ("--data", class_folders(tmp_path / "data", train=23), "--cutmix_alpha", 0, "--crop_padding", 0)
    elif task == "dino":
        # The Trainer averages the loss over processes only when it logs.
        flags = ("--data", class_folders(tmp_path / "data"), *TINY_DINO, "--logging_steps", 1)
    else:
        flags = (
            "--data",
            mask_folders(tmp_path / "data", val=21),
            "--task",
            task,
            "--auto_augment",
            "none",
            "--rescale_range",
            1,
            1,
        )
    command = (write_recipe(tmp_path), *SGD, *flags, "--output_dir")
    cli("train", *command, tmp_path / "one")
    launch_two(
        ROOT / "train.py",
        *command,
        tmp_path / "two",
        "--per_device_train_batch_size",
        2,
        "--per_device_eval_batch_size",
        4,
    )
    one, two = (read_json(tmp_path / name / "all_results.json") for name in ("one", "two"))
    assert (one["world_size"], two["world_size"], two["eval_samples"]) == (1, 2, 21)
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=1e-5)
    scores = {"classification": "eval_accuracy", "segmentation": "eval_mean_iou", "dino": "eval_knn_accuracy"}
    for name in (scores[task], "train_loss" if task == "dino" else "eval_loss", "eval_min_mad"):
        assert two[name] == pytest.approx(one[name], abs=1e-5)


RANKS = """
import sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import TrainingArguments
from modeling_locality import CutMixCollator, LocalityTrainer
from modeling_locality.data.loading import load_labelled
from modeling_locality.data.options import DataOptions
from modeling_locality.training.parallel import whole_model
from tests.support.files import noise
from tests.support.models import tiny

def gathered(value):
    dist.all_gather_object(values := [None, None], value)
    return values

data, folder = sys.argv[1:]
sizes = {"per_device_train_batch_size": 2, "max_steps": 2, "save_steps": 1, "dataloader_num_workers": 2}
args = TrainingArguments(folder, use_cpu=True, **sizes)
assert args.world_size == 2

same_rows = [{"image": noise(), "label": 0}] * 8
trainer = LocalityTrainer(tiny(), args, CutMixCollator(3), same_rows)
first, second = gathered(next(iter(loader := trainer.get_train_dataloader()))["pixel_values"])
loader.close()
assert not torch.equal(first, second), "the ranks drew the same augmentation"

writes = []
sys.addaudithook(lambda event, a: event == "open" and str(a[0]).startswith(folder) and a[2] & 3 and writes.append(a[0]))
trainer.train()
assert [bool(count) for count in gathered(len(writes))] == [True, False], writes

stream = load_labelled(DataOptions(data=data, streaming=True)).rows
trainer = LocalityTrainer(tiny(num_labels=24), args, CutMixCollator(24, cutmix_alpha=0), *stream.values())
batches = iter(loader := trainer.get_train_dataloader())
seen = gathered([label for _ in range(6) for label in next(batches)["labels"].argmax(1).tolist()])
loader.close()
assert sorted(seen[0] + seen[1]) == list(range(24)), seen
assert trainer.evaluate()["eval_samples"] == 21

torch.manual_seed(0)
model, pixels = tiny(use_gaussian_bias=True), torch.randn(1, 3, 16, 16)
expected = model(pixels).logits
for module in (*model.vit.layers, model):
    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
copy = whole_model(model)
trainer.model = model
trainer.save_model(folder + "/sharded")
if args.process_index == 0:  # alone, which would hang on a sharded model
    assert torch.equal(copy(pixels).logits, expected)
    assert "_fsdp" not in open(folder + "/sharded/config.json").read()
    assert open(folder + "/sharded/modeling_locality_vit.py").read()
    print("all checks passed")
dist.barrier()
"""


def test_ranks_differ_share_streams_and_leave_writing_to_the_first(tmp_path):
    names = {"label": [f"class {index}" for index in range(24)]}
    for shard in range(4):
        columns = {"image": [noise()] * 6, "label": list(range(6 * shard, 6 * shard + 6))}
        write_parquet(tmp_path / f"data/train-0000{shard}-of-00004.parquet", columns, names)
    write_parquet(tmp_path / "data/test.parquet", {"image": [noise()] * 21, "label": list(range(21))}, names)
    (tmp_path / "ranks.py").write_text(RANKS)
    assert "all checks passed" in launch_two(tmp_path / "ranks.py", tmp_path / "data", tmp_path / "run")


def start(command):
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[1]
        time.sleep(0.001)


def noisy_run(tmp_path, epochs):
    flags = ("--auto_augment", "rand", "--drop_path_rate", 0.3, "--use_gaussian_bias", "--num_train_epochs", epochs)
    saving = ("--save_strategy", "steps", "--save_steps", 5, "--save_total_limit", 1)
    return (write_recipe(tmp_path), "--data", class_folders(tmp_path / "data"), *flags, *saving, "--output_dir")


def test_kills_at_random_moments_change_nothing(cli, tmp_path):
    """Every other kill lands during a save. LOCALITY_TEST_KILLS=10 gives the long form."""
    kills, rng, folder = int(os.environ.get("LOCALITY_TEST_KILLS", 3)), random.Random(0), tmp_path / "killed"
    arguments = noisy_run(tmp_path, epochs=8 * kills)
    cli("train", *arguments, tmp_path / "whole")
    during_saves = 0
    for kill in range(kills):
        earlier = set(folder.glob("checkpoint-*"))
        process = start(train_command(*arguments, folder, "--dataloader_num_workers", rng.choice([0, 2])))
        wait_for(lambda earlier=earlier: set(folder.glob("checkpoint-*")) - earlier, process)
        time.sleep(rng.uniform(0, 0.25))
        if kill % 2 == 0:
            wait_for(lambda: any(folder.glob(".saving/training/checkpoint-*/config.json")), process)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        during_saves += (folder / ".saving").exists()
    print(f"{during_saves} of {kills} kills landed during a save")
    assert during_saves and not (folder / "all_results.json").exists()
    run(*train_command(*arguments, folder))
    assert_same_weights(tmp_path / "whole", folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_with_workers_running(tmp_path, number):
    process = start(train_command(*noisy_run(tmp_path, 1000), tmp_path / "run", "--dataloader_num_workers", 2))
    wait_for(lambda: any((tmp_path / "run").glob("checkpoint-*")), process)
    os.killpg(process.pid, number)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and "saved step" in errors and "Traceback" not in errors
