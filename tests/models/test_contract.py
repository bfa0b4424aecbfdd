"""What every variant must do."""

import copy

import pytest
import torch
import transformers as hf

from modeling_locality import CutMixCollator, LocalityTrainer, analyze, convert
from modeling_locality.models.positions import MixedRoPE
from tests.support.files import noise
from tests.support.models import VARIANTS, build, save, tiny_processor

every_variant = pytest.mark.parametrize("variant", VARIANTS)


def rectangle():
    return {"pixel_values": torch.randn(2, 3, 12, 28), "labels": torch.tensor([0, 2])}


def loss_and_gradients(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return loss.detach(), [parameter.grad.clone() for parameter in model.parameters()]


@every_variant
def test_save_and_load_through_every_auto_class(variant, tmp_path):
    model, pixels = build(variant), rectangle()["pixel_values"]
    expected = model.base_model(pixels).last_hidden_state
    folder = save(model, tmp_path)
    assert torch.equal(hf.AutoModelForImageClassification.from_pretrained(folder)(pixels).logits, model(pixels).logits)
    for loaded in (
        hf.AutoModel.from_pretrained(folder),
        hf.AutoModelForSemanticSegmentation.from_pretrained(folder),
        convert(folder),
    ):
        assert torch.equal(loaded.base_model(pixels).last_hidden_state, expected)
    assert len(hf.pipeline("image-classification", model=str(folder))(noise())) == 3


@every_variant
def test_eager_equals_sdpa_and_both_return_attentions(variant):
    model, batch = build(variant), rectangle()
    expected = loss_and_gradients(model, batch)
    maps = model(**batch, output_attentions=True).attentions
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(loss_and_gradients(model, batch), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model(**batch, output_attentions=True).attentions, maps)
    assert len(maps) == (4 if "swin" in variant else 2)


@every_variant
def test_gradient_checkpointing_recomputes_and_changes_nothing(variant):
    model, batch, calls = build(variant, drop_path_rate=0.3).train(), rectangle(), []
    next(m for name, m in model.named_modules() if name.endswith("q_proj")).register_forward_hook(
        lambda *_: calls.append(1)
    )
    torch.manual_seed(1)
    expected = loss_and_gradients(model, batch)
    getattr(
        model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
    )()  # as transformers 5.17 has it
    torch.manual_seed(1)
    torch.testing.assert_close(loss_and_gradients(model, batch), expected)
    assert len(calls) == 3


@every_variant
def test_a_small_input_does_not_change_a_later_result(variant):
    model, pixels = build(variant), torch.randn(1, 3, 32, 32)
    expected = model(pixels).logits
    model(torch.randn(1, 3, 4, 4))
    assert torch.equal(model(pixels).logits, expected)


@every_variant
def test_bfloat16_weights_and_autocast(variant):
    model, pixels = build(variant), rectangle()["pixel_values"]
    expected = model(pixels).logits
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(pixels).logits.float(), expected, atol=0.15, rtol=0.05)
    torch.testing.assert_close(model.bfloat16()(pixels).logits.float(), expected, atol=0.15, rtol=0.05)


@every_variant
def test_analysis_sees_every_block_on_a_rectangle(variant):
    model, pixels = build(variant), torch.randn(2, 3, 16, 32)
    result, prefix = analyze(model, pixels).to_dict(), model.config.num_prefix_tokens
    own = [
        maps.diagonal(dim1=2, dim2=3)[..., prefix:].mean((0, 2)).tolist()
        for maps in model(pixels, output_attentions=True).attentions
    ]
    assert result["self_attention"] == [pytest.approx(heads, abs=1e-5) for heads in own]
    assert result["num_prefix_tokens"] == prefix
    assert result["grid"][1] == 2 * result["grid"][0]


@every_variant
@pytest.mark.parametrize("head", ["linear", "mlp", "multiscale", "guided"])
def test_segmentation_heads(variant, head):
    model = build(variant, hf.AutoModelForSemanticSegmentation, segmentation_head=head)
    outputs = model(torch.randn(1, 3, 13, 27), labels=torch.randint(3, (1, 13, 27)))
    outputs.loss.backward()
    assert outputs.logits.shape == (1, 3, 13, 27)
    assert next(model.base_model.get_input_embeddings().parameters()).grad.any()


@every_variant
def test_the_backbones_channels_are_those_of_its_maps(variant):
    backbone = build(variant, hf.AutoBackbone, out_indices=[0, 1, 2])
    assert [maps.shape[1] for maps in backbone(torch.randn(1, 3, 16, 24)).feature_maps] == backbone.channels


@every_variant
def test_resuming_under_the_trainer_is_exact(variant, tmp_path):
    start, rows = (
        build(variant, drop_path_rate=0.2),
        [{"image": noise(index), "label": index % 3} for index in range(8)],
    )

    def train(resume):
        args = hf.TrainingArguments(
            tmp_path, use_cpu=True, max_steps=3, save_steps=1, per_device_train_batch_size=4, disable_tqdm=True
        )
        trainer = LocalityTrainer(copy.deepcopy(start), args, CutMixCollator(3, image_processor=tiny_processor()), rows)
        trainer.train(resume)
        return trainer.model.state_dict()

    torch.testing.assert_close(train(None), train(str(tmp_path / "checkpoint-1")), atol=0, rtol=0)


def test_ropes_first_frequencies():
    frequencies = MixedRoPE(3, 16).initial_frequencies()
    torch.testing.assert_close(frequencies.norm(dim=0), (10 ** (-torch.arange(4) / 4)).repeat(3, 2))
    assert (frequencies[..., :4] * frequencies[..., 4:]).sum(0).abs().max() < 1e-6


@every_variant
@pytest.mark.parametrize("auto_class", [hf.AutoModel, hf.AutoModelForSemanticSegmentation, hf.AutoBackbone])
def test_hidden_states_can_be_asked_for_by_index(variant, auto_class):
    model, pixels = build(variant, auto_class), torch.randn(1, 3, 16, 16)
    every = model(pixels, output_hidden_states=True)
    some = model(pixels, output_hidden_states=[0, -2])
    torch.testing.assert_close(some.hidden_states, (*every.hidden_states[:2], None))
    torch.testing.assert_close(some[0], every[0])
    assert model(pixels).hidden_states is None
    assert not any(module._forward_hooks for module in model.modules())
