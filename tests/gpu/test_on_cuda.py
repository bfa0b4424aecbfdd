"""Tests that need a GPU. They need pytest alone, so that `make gpu-check` runs them on a bare machine.

Each also runs on the CPU, so that a failure on a GPU is never a mistake in the test.
"""

import copy

import pytest
import torch
from transformers import TrainingArguments

import modeling_locality as ml
from tests.support.files import class_folders, mask_folders, noise, write_recipe
from tests.support.models import LOCAT, tiny

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])
pytestmark = pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), CUDA])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [(12, 20), (64, 48)], ids=["mask", "factors"])
@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_match_the_cpus(device, dtype, size, frozen):
    torch.manual_seed(0)
    model = tiny(**LOCAT, num_register_tokens=2)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or "gaussian" in name)
    batch = {"pixel_values": torch.randn(4, 3, *size), "labels": torch.tensor([0, 1, 2, 0])}
    (expected,) = torch.autograd.grad(model(**batch).loss, model.vit.layers[0].attention.gaussian.variance.weight)
    moved = copy.deepcopy(model).to(device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        loss = moved(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
    (found,) = torch.autograd.grad(256 * loss, moved.vit.layers[0].attention.gaussian.variance.weight)
    assert (found.cpu() / 256 - expected).norm() < (0.02 if dtype == torch.float32 else 0.2) * expected.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_classifier_trains_with_workers_and_is_analysed(device, tmp_path, precision):
    keys = {precision: True, "tf32": "auto", "dataloader_num_workers": "auto", "use_cpu": device == "cpu"}
    data = class_folders(tmp_path / "data")
    run = ml.train(write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", num_train_epochs=6, **LOCAT, **keys)
    assert run.results["eval_accuracy"] > 0.9
    here, there = (ml.analyze(run.folder, data, device=name).summary["min_mad"] for name in ("cpu", device))
    assert there == pytest.approx(here, abs=1e-3)


def test_a_segmenter_scores_and_predicts_as_on_the_cpu(device, tmp_path):
    keys = {"task": "segmentation", "segmentation_head": "multiscale", "use_cpu": device == "cpu", "max_steps": 20}
    data = mask_folders(tmp_path / "data")
    run = ml.train(write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", **keys)
    for options in ({}, {"tile_size": 12}, {"protocol": "hummingbird"}):
        here, there = (ml.evaluate(run.folder, data, device=name, **options)["mean_iou"] for name in ("cpu", device))
        assert there == pytest.approx(here, abs=0.02)
    [prediction] = ml.predict(run.folder, noise(size=(21, 30)), device=device)
    assert prediction.mask.shape == (21, 30)


def test_every_gpu_of_one_process_computes_in_bfloat16(device, tmp_path):
    model, seen = tiny(ml.LocalityViTForSemanticSegmentation, segmentation_head="multiscale"), []
    model.vit.layers[0].mlp.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    sizes = {"max_steps": 3, "per_device_train_batch_size": 2, "save_strategy": "no"}
    args = TrainingArguments(tmp_path, bf16=True, use_cpu=device == "cpu", **sizes)
    rows = [{"image": noise(), "mask": torch.randint(3, (16, 16))}] * 48
    ml.LocalityTrainer(model, args, ml.SegmentationCollator(3), rows).train()
    assert seen == [torch.bfloat16] * 3 * max(args.n_gpu, 1)
