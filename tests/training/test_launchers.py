"""Every launcher file in `configs/accelerate`, with two CPU processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import class_folders, read_json, write_recipe
from tests.support.models import assert_same_weights
from tests.support.processes import ROOT, free_port, launch_two

# accelerate turns FSDP off without a GPU. The launcher still hands over the file's settings, so this turns it back on.
SHARDED = """
import sys, torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, state
from torch.distributed.device_mesh import init_device_mesh
from transformers import TrainingArguments
import modeling_locality as ml
from modeling_locality.training.parallel import is_sharded, whole_model
from accelerate.utils import fsdp2_prepare_model
from types import SimpleNamespace
from tests.support.models import LOCAT, scramble, tiny

args = TrainingArguments(sys.argv[1], use_cpu=True)
assert args.world_size == 2
swin = ml.LocalitySwinConfig(image_size=16, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=2, num_labels=3)
for make, labels in [
    (lambda: tiny(**LOCAT), (4,)),
    (lambda: tiny(num_jumbo_tokens=2), (4,)),
    (lambda: tiny(ml.LocalityViTForSemanticSegmentation, segmentation_head="multiscale"), (4, 16, 16)),
    (lambda: scramble(ml.LocalitySwinForSemanticSegmentation(swin)), (4, 16, 16)),
]:
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    plugin = FullyShardedDataParallelPlugin()
    assert plugin.fsdp_version == 2
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("shard",))
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin), torch_device_mesh=mesh, mixed_precision="no", is_main_process=True,
        parallelism_config=SimpleNamespace(fsdp_dim_names=["shard"]), device=torch.device("cpu"),
    )
    alone, sharded = models[0], fsdp2_prepare_model(accelerator, models[1])
    assert all(is_sharded(module) for module in sharded.modules() if type(module).__name__.endswith("Layer"))
    for _ in range(2):
        batch = torch.randn(4, 3, 16, 16), torch.randint(3, labels)
        for model, inputs in ((alone, batch), (sharded, [part.chunk(2)[args.process_index] for part in batch])):
            model(*inputs).loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    torch.testing.assert_close(whole_model(sharded).state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-4)
print("sharded models match")
"""


def test_every_launcher_file_is_started_below_or_in_test_processes():
    assert {path.stem for path in (ROOT / "configs/accelerate").iterdir()} == {"fsdp", "multi-gpu", "multi-node"}


@pytest.mark.slow
def test_fsdps_wrapping_trains_as_one_process_does(tmp_path):
    (tmp_path / "sharded.py").write_text(SHARDED)
    assert "sharded models match" in launch_two(tmp_path / "sharded.py", tmp_path, config="fsdp")


@pytest.mark.slow
def test_two_machines_train_as_one_process_does(cli, tmp_path):
    flags = ("--optim", "sgd", "--cutmix_alpha", 0, "--max_steps", 3, "--data", class_folders(tmp_path / "data"))
    command, port = (write_recipe(tmp_path), *flags, "--output_dir"), free_port()
    cli("train", *command, tmp_path / "one")

    def machine(rank):
        halves = (tmp_path / "two", "--per_device_train_batch_size", 2)
        launch_two("--machine_rank", rank, ROOT / "train.py", *command, *halves, config="multi-node", port=port)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(machine, (0, 1)))
    assert read_json(tmp_path / "two/all_results.json")["world_size"] == 2
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=1e-5)
