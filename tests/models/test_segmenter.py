import math
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForSemanticSegmentation, pipeline

from modeling_locality import LocalityViTForSemanticSegmentation
from tests.support.files import noise
from tests.support.models import SEGMENTER, save, tiny, tiny_config


def segmenter(**fields):
    return tiny(LocalityViTForSemanticSegmentation, **fields)


@pytest.mark.parametrize("head", ["linear", "mlp", "multiscale"])
def test_heads_give_logits_at_the_inputs_size_and_train_every_own_weight(head):
    model = segmenter(segmentation_head=head)
    outputs = model(torch.randn(2, 3, 18, 27), labels=torch.randint(3, (2, 18, 27)))
    assert outputs.logits.shape == (2, 3, 18, 27)
    assert outputs.hidden_states is None
    outputs.loss.backward()
    assert all(parameter.grad.any() for parameter in model.segmentation_head.parameters())
    assert not any("BatchNorm" in type(module).__name__ for module in model.modules())


def test_the_mlp_head_is_the_papers_probe():
    model, pixels = segmenter(segmentation_head="mlp"), torch.randn(1, 3, 8, 16)
    outputs = model(pixels, output_hidden_states=True)
    convolution, norm, _ = model.segmentation_head.hidden
    hidden = convolution(outputs.hidden_states[-1][:, 1:].mT.reshape(1, 16, 2, 4))
    assert hidden.shape[1] == 512
    hidden = torch.nn.functional.gelu(torch.nn.functional.group_norm(hidden, 1, norm.weight, norm.bias))
    expected = torch.nn.functional.interpolate(model.segmentation_head.predictor(hidden), (8, 16), mode="bilinear")
    torch.testing.assert_close(outputs.logits, expected)


def test_a_wholly_ignored_batch_gives_zero_loss_and_finite_gradients():
    model = segmenter()
    for count in (None, torch.tensor(0)):
        loss = model(torch.randn(1, 3, 16, 16), labels=torch.full((1, 16, 16), 255), num_items_in_batch=count).loss
        loss.backward()
        assert loss == 0
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("ignored", [255, -100])
def test_uniform_logits_on_a_half_ignored_mask_give_ln_classes(ignored):
    model = segmenter()
    for parameter in model.segmentation_head.parameters():
        torch.nn.init.zeros_(parameter)
    labels = torch.zeros(1, 16, 16, dtype=torch.long)
    labels[:, :8] = ignored
    for count in (None, (labels != -100).sum()):
        loss = model(torch.randn(1, 3, 16, 16), labels=labels, num_items_in_batch=count).loss
        assert loss.item() == pytest.approx(math.log(3))


def test_a_marker_at_the_edge_stays_aligned_when_the_patch_does_not_divide_the_size():
    model = LocalityViTForSemanticSegmentation(tiny_config(patch_size=14, position_embedding_type="none")).eval()
    with torch.no_grad():  # each patch passes its own brightness straight to class 1
        for name, parameter in model.named_parameters():
            parameter.fill_("layernorm.weight" in name)
        model.vit.embeddings.projection.weight[0] = 1
        model.segmentation_head.predictor.weight[1, 0] = 1
    pixels = torch.zeros(1, 3, 360, 480)
    pixels[..., 352:, 477:] = 1
    score = model(pixels).logits[0, 1]
    assert score[359, 479] > 0
    assert not score[:340].any()
    assert not score[:, :465].any()


def test_the_auto_class_and_the_pipeline(tmp_path):
    folder = save(segmenter(), tmp_path)
    assert isinstance(AutoModelForSemanticSegmentation.from_pretrained(folder), LocalityViTForSemanticSegmentation)
    segments = pipeline("image-segmentation", model=str(folder))(noise(size=(21, 30)))
    assert {segment["mask"].size for segment in segments} == {(30, 21)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fsdp_does_not_round_or_overflow_the_count_of_labels(monkeypatch, dtype):
    model = segmenter()
    for parameter in model.segmentation_head.parameters():
        torch.nn.init.zeros_(parameter)
    masks = torch.zeros(2, 225, 225, dtype=torch.long)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        count = torch.tensor(2.0 * masks.numel())  # The Trainer's count is a float, here over two batches.
        loss = model(torch.randn(2, 3, 16, 16), labels=masks, num_items_in_batch=count).loss
    finally:
        distributed.destroy_process_group()
    assert loss.item() == pytest.approx(math.log(3) / 2, rel=1e-5)


def test_the_loss_alone_is_the_same_without_keeping_full_size_logits(monkeypatch):
    model = tiny(SEGMENTER, num_labels=150).double()
    pixels, masks = torch.randn(3, 3, 30, 22).double(), torch.randint(150, (3, 30, 22))
    masks[0], masks[1, :9] = 255, -100
    monkeypatch.setattr("modeling_locality.models.losses.LOGITS_AT_ONCE", 1)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t):
        lean = model(pixels, masks, loss_only=True).loss
    assert max(sizes) < masks.numel() * 150 / 10
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (lean, model(pixels, masks).loss))
    torch.testing.assert_close(*gradients)
