import pytest
import timm
import torch
from transformers import ViTConfig, ViTForImageClassification

from modeling_locality import LocalityViTForImageClassification, LocalityViTForSemanticSegmentation, LocalityViTModel
from modeling_locality.models import resize_position_table
from tests.support.models import SIZES, save, scramble, tiny, tiny_config


def test_with_all_options_off_it_is_transformers_vit():
    stock = scramble(
        ViTForImageClassification(ViTConfig(**SIZES, intermediate_size=32, num_labels=3, layer_norm_eps=1e-6))
    )
    ours = LocalityViTForImageClassification(tiny_config()).eval()
    ours.load_state_dict({name.replace("patch_embeddings.", ""): tensor for name, tensor in stock.state_dict().items()})
    for size in ((16, 16), (8, 28)):
        pixels = torch.randn(2, 3, *size)
        expected = stock(pixels, interpolate_pos_encoding=True, output_hidden_states=True)
        actual = ours(pixels, output_hidden_states=True)
        torch.testing.assert_close((actual.logits, actual.hidden_states), (expected.logits, expected.hidden_states))


def test_224_px_at_patch_14_with_four_registers():
    model = tiny(LocalityViTModel, image_size=224, patch_size=14, num_register_tokens=4)
    outputs = model(pixels := torch.randn(1, 3, 224, 224), output_hidden_states=True)
    assert outputs.last_hidden_state.shape[1] == 261
    assert model.feature_maps(outputs, pixels.shape, [2], True)[0].shape[2:] == (16, 16)


@pytest.mark.parametrize(
    ("model_class", "fields"),
    [
        (LocalityViTForImageClassification, {"pooling": "mean"}),
        (LocalityViTForImageClassification, {"pooling": "cls_mean"}),
        (LocalityViTForSemanticSegmentation, {"segmentation_head": "mlp"}),
    ],
)
def test_final_register_states_reach_no_output(model_class, fields):
    model, pixels = tiny(model_class, num_register_tokens=4, **fields), torch.randn(2, 3, 16, 16)
    expected = model(pixels).logits
    overwrite = model.vit.layers[-1].register_forward_hook
    overwrite(lambda _, __, states: states.index_fill(1, torch.arange(1, 5), 1e3), prepend=True)
    assert torch.equal(model(pixels).logits, expected)


def test_resizing_the_position_table_loses_no_row_and_keeps_the_prefix():
    table = torch.randn(1, 3 + 14 * 14, 4)
    resized = resize_position_table(table, (14, 14), (976 // 16, 976 // 16), False)
    assert resized.shape[1] == 3 + 61 * 61
    assert torch.equal(resized[:, :3], table[:, :3])


def test_the_position_table_is_resized_for_a_grid_with_as_many_patches():
    model = tiny(LocalityViTModel)
    wide, square = (model.embeddings(torch.zeros(1, 3, *size))[0] for size in ((8, 32), (16, 16)))
    assert not torch.allclose(wide, square)


def test_prr_is_timms():
    model = tiny(LocalityViTModel, pooling="prr", num_register_tokens=2)
    oracle = timm.models.VisionTransformer(embed_dim=16, depth=1, num_heads=2, reg_tokens=2, global_pool="prr")
    outputs = model(torch.randn(3, 3, 16, 16))
    torch.testing.assert_close(outputs.pooler_output, oracle.pool(outputs.last_hidden_state))


def test_prr_sends_every_patch_an_uneven_gradient_and_cls_none():
    def patch_gradients(pooling):
        model = tiny(pooling=pooling)
        outputs = model(torch.randn(1, 3, 16, 16), labels=torch.tensor([1]), output_hidden_states=True)
        return torch.autograd.grad(outputs.loss, outputs.hidden_states[-1])[0][0, 1:].norm(dim=-1)

    prr = patch_gradients("prr")
    assert prr.min() > 0
    assert prr.max() > 2 * prr.min()
    assert not patch_gradients("cls").any()


def test_soft_targets_get_softmax_cross_entropy():
    model = tiny()
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([2.0, 0, 0])
    pixels = torch.randn(1, 3, 16, 16)
    assert model(pixels, labels=torch.tensor([[0.7, 0.3, 0]])).loss.item() == pytest.approx(0.8395, abs=1e-4)
    assert model(pixels, labels=torch.tensor([0])).loss.item() == pytest.approx(0.2395, abs=1e-4)
    assert model.config.problem_type is None  # or the pipeline would apply a sigmoid


def test_stochastic_depth_acts_only_in_training():
    model, pixels = tiny(drop_path_rate=0.5), torch.randn(1, 3, 16, 16).expand(32, -1, -1, -1)
    assert [layer.drop_path_rate for layer in model.vit.layers] == [0, 0.5]
    assert model(pixels).logits.std(0).max() < 1e-5
    assert model.train()(pixels).logits.std(0).max() > 1e-2


@pytest.mark.parametrize(
    "change",
    [{"num_register_tokens": 2}, {"patch_size": 8, "ignore_mismatched_sizes": True}],
)
def test_a_backbone_tensor_left_random_is_an_error(change, tmp_path):
    with pytest.raises(ValueError, match="convert"):
        LocalityViTModel.from_pretrained(save(tiny(), tmp_path), **change)


def test_a_new_head_may_start_random_and_the_backbone_is_kept(tmp_path):
    source = tiny(use_gaussian_bias=True, gaussian_bias_gate=True, layerscale_value=0.1)
    model = LocalityViTForSemanticSegmentation.from_pretrained(save(source, tmp_path))
    torch.testing.assert_close(model.vit.state_dict(), source.vit.state_dict(), atol=0, rtol=0)
    assert 0.005 < model.segmentation_head.predictor.weight.std() < 0.05


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 1, 16, 16), (1, 3, 3, 16)])
def test_a_wrong_input_shape_is_explained(shape):
    with pytest.raises(ValueError, match="must be"):
        tiny()(torch.zeros(shape))


@pytest.mark.parametrize("grid", [(3, 9), (11, 4)])
def test_on_mps_the_antialiased_resize_needs_no_backward_kernel(monkeypatch, grid):
    table = torch.randn(1, 1 + 6 * 6, 4, requires_grad=True)
    expected = resize_position_table(table, (6, 6), grid, True)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.delattr(torch.nn.functional, "interpolate")
    found = resize_position_table(table, (6, 6), grid, True)
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(resized, table, direction) for resized in (found, expected)))
