import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

import modeling_locality as ml
from modeling_locality.reports.features_result import Features
from modeling_locality.transforms.processors import cropping_processor
from tests.support.families import EXAMPLES, TIMM, WIDE
from tests.support.files import noise, write_image
from tests.support.models import SIZES, build, save, scramble, tiny


def close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), atol=1e-4, rtol=0)


def check_dinov2(model, pixels, grid):
    outputs, patch = model(pixels, output_attentions=True), model.config.patch_size
    features = ml.extract_features(model, pixels, batch_size=1)
    close(features.patches, outputs.last_hidden_state[:, 5:].unflatten(1, grid))
    close(features.pooled, outputs.pooler_output)
    close(ml.attention_maps(model, pixels).maps, outputs.attentions[-1][:, :, 0, 5:].unflatten(2, grid))
    pointed = ml.attention_maps(model, pixels, layer=0, query=(3 * patch + 1, 2 * patch - 1)).maps
    close(pointed, outputs.attentions[0][:, :, 5 + grid[1] + 3, 5:].unflatten(2, grid))
    rolled = eye = torch.eye(outputs.attentions[0].shape[-1])
    for attention in outputs.attentions:
        rolled = (attention.mean(1) + eye) / 2 @ rolled
    close(ml.attention_maps(model, pixels, rollout=True).maps, rolled[:, None, 0, 5:].unflatten(2, grid))


def check_siglip(model, pixels, grid):
    outputs = model(pixels, output_attentions=True)
    features, tokens = ml.extract_features(model, pixels), outputs.last_hidden_state
    close(features.patches, tokens.unflatten(1, grid))
    close(features.pooled, outputs.pooler_output)
    close(ml.attention_maps(model, pixels, query=(0, 0)).maps, outputs.attentions[-1][:, :, 0].unflatten(2, grid))
    head = model.head.attention
    weights, biases = head.in_proj_weight.chunk(3), head.in_proj_bias.chunk(3)
    query = (model.head.probe[0, 0] @ weights[0].T + biases[0]).view(head.num_heads, -1)
    keys = (tokens @ weights[1].T + biases[1]).unflatten(2, query.shape)
    pooling = (torch.einsum("hd,bthd->bht", query, keys) / head.head_dim**0.5).softmax(-1)
    close(ml.attention_maps(model, pixels).maps, pooling.unflatten(2, grid))


def test_dinov2_with_registers_on_a_grid_that_is_not_square():
    config = hf.Dinov2WithRegistersConfig(**SIZES, attn_implementation="eager")
    check_dinov2(scramble(hf.Dinov2WithRegistersModel(config)), torch.randn(2, 3, 12, 22), (3, 5))


def test_siglip_and_its_pooling_head():
    model = scramble(hf.SiglipVisionModel(hf.SiglipVisionConfig(**WIDE, attn_implementation="eager")))
    check_siglip(model, torch.randn(2, 3, 16, 16), (4, 4))
    with pytest.raises(ml.UserError, match="Give a `query`"):
        ml.attention_maps(model, torch.randn(1, 3, 16, 16), layer=0)


@pytest.mark.download
def test_the_pretrained_models_too():
    dinov2 = hf.AutoModel.from_pretrained("facebook/dinov2-with-registers-small", attn_implementation="eager")
    check_dinov2(dinov2, torch.randn(1, 3, 112, 168), (8, 12))
    siglip = hf.SiglipVisionModel.from_pretrained("google/siglip-base-patch16-224", attn_implementation="eager")
    check_siglip(siglip, torch.randn(1, 3, 224, 224), (14, 14))


def test_a_timm_vit():
    model, pixels, seen = scramble(timm.create_model("vit_tiny_patch16_224", **TIMM)), torch.randn(2, 3, 16, 16), []
    close(ml.extract_features(model, pixels).patches, model.forward_features(pixels)[:, 1:].unflatten(1, (4, 4)))
    maps = ml.attention_maps(model, pixels).maps
    model.blocks[-1].attn.fused_attn = False
    model.blocks[-1].attn.attn_drop.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(pixels)
    close(maps, seen[0][:, :, 0, 1:].unflatten(2, (4, 4)))


@pytest.mark.parametrize("family", [*EXAMPLES, "timm with a pooling head"])
def test_every_family_takes_photos_of_any_shape(family):
    headed = {"class_token": False, "global_pool": "map"}
    model = (
        EXAMPLES[family].make() if family in EXAMPLES else timm.create_model("vit_tiny_patch16_224", **TIMM, **headed)
    )
    photos = [noise(size=(30, 60)), noise(1, (31, 59)), noise(2, (60, 20))]
    features = ml.extract_features(model, photos)
    assert len(features.patches) == 3
    assert features.pca().colors.shape == (*features.patches.shape[:3], 3)
    for query in (None, (19, 29)):
        maps = ml.attention_maps(model, photos, query=query).maps
        totals = maps.sum((2, 3))
        assert maps.shape[2:] == features.patches.shape[1:3]
        assert (totals > 0.5).all()
        assert (totals < 1 + 1e-5).all()
        if family not in EXAMPLES or not EXAMPLES[family].num_prefix:
            close(totals, torch.ones_like(totals))


def test_a_spot_at_the_edge_of_a_wide_photo_stays_where_it_is(tmp_path):
    """The processor would crop the spot away. The model's attention is on tokens like the query's own."""
    model = tiny(ml.LocalityViTModel, position_embedding_type="none", num_hidden_layers=1)
    attention = model.layers[0].attention
    attention.k_proj.load_state_dict(attention.q_proj.state_dict())
    folder = save(model, tmp_path / "model", cropping_processor(16))
    photo = np.full((100, 400, 3), 128, np.uint8)
    photo[50:75, 350:375] = (255, 0, 0)
    features = ml.extract_features(folder, photo)
    distances = (features.patches[0] - features.patches[0, 0, 0]).norm(dim=-1)
    assert distances.shape == (4, 16)
    assert divmod(int(distances.argmax()), 16) == (2, 14)
    for result in (features.similarity((360, 60)), ml.attention_maps(folder, photo, query=(360, 60))):
        assert divmod(int(result.maps.reshape(-1, 64).mean(0).argmax()), 16) == (2, 14)
        assert [image.get_extent() for image in result.figure().axes[1].images] == [[0, 400, 100, 0]] * 2
    with pytest.raises(ml.UserError, match="which is 400x100"):
        features.similarity((60, 360))


def planted(patches):
    frames = ml.extract_features(tiny(), [noise()] * len(patches)).frames
    return Features(patches, patches[:, 0, 0], patches.norm(dim=-1) > 100, frames)


def test_pca_has_one_basis_that_outliers_do_not_take_over():
    patches = torch.randn(2, 8, 8, 16) * torch.tensor([9, 6, 3, *[0.01] * 13])
    patches[1, 0, 0] = patches[0, 5, 5]
    clean = planted(patches).pca().colors
    assert torch.equal(clean[1, 0, 0], clean[0, 5, 5])
    assert np.corrcoef(clean[..., 0].ravel(), patches[..., 0].ravel())[0, 1] > 0.95
    patches[:, 7, :3, 9] = torch.tensor([1000, -2000, 3000])
    assert (planted(patches).pca().colors - clean)[:, :7].abs().mean() < 0.03


@pytest.mark.parametrize("sign", [1, -1])
def test_pca_masks_what_lies_along_the_borders(sign):
    patches, is_object = torch.randn(1, 8, 8, 16), torch.zeros(1, 8, 8, dtype=torch.bool)
    is_object[:, 1:7, 1:7] = True
    patches[is_object] += 5 * sign
    masked = planted(patches).pca(mask_background=True)
    assert torch.equal(masked.foreground, is_object)
    assert not masked.colors[~is_object].any()


def test_rollout_says_where_it_is_undefined():
    for model in (EXAMPLES["Swin"].make(), tiny(num_jumbo_tokens=2)):
        with pytest.raises(ml.UserError, match="Rollout is undefined"):
            ml.attention_maps(model, noise(), rollout=True)


def test_results_draw_themselves_and_save(tmp_path):
    features, maps = ml.extract_features(tiny(), [noise(), noise(1)]), ml.attention_maps(tiny(), noise())
    assert features._repr_png_().startswith(b"\x89PNG")
    for result, name, start in (
        (maps, "a.svg", b"<?xml"),
        (features, "b.pdf", b"%PDF"),
        (features.pca(), "c.png", b"\x89PNG"),
    ):
        assert result.save(tmp_path / name).read_bytes().startswith(start)
    assert torch.equal(load_file(features.save(tmp_path / "all.safetensors"))["patches"], features.patches)


def test_the_command_writes_each_photo_at_its_own_shape(cli, tmp_path):
    model, sizes = save(tiny(), tmp_path / "model"), {"wide": (20, 60), "more/tall": (40, 20)}
    for name, size in sizes.items():
        write_image(tmp_path / f"photos/{name}.png", noise(size=size))
    for _ in range(2):  # its own pictures are not taken for photos
        cli("features", model, tmp_path / "photos", "--output_dir", tmp_path / "photos/out")
    assert len(list((tmp_path / "photos/out/pca").rglob("*.png"))) == 2
    for name, size in sizes.items():
        stored = load_file(tmp_path / f"photos/out/features/{name}.safetensors")
        close(stored["patches"], ml.extract_features(model, noise(size=size)).patches[0])
        assert Image.open(tmp_path / f"photos/out/pca/{name}.png").size == size[::-1]


def test_gaussian_parameters_rebuild_the_models_attention():
    """With keys of 0, the attention is the softmax of the bias alone."""
    model = tiny(use_gaussian_bias=True, gaussian_bias_gate=True, num_register_tokens=2)
    for layer in model.vit.layers:
        torch.nn.init.zeros_(layer.attention.k_proj.weight)
    pixels = torch.randn(3, 3, 12, 16)
    found = ml.gaussian_parameters(model, pixels, batch_size=2)
    assert (found.variances.shape, found.strengths.shape) == ((3, 2, 2, 3, 4, 2), (3, 2, 2, 3, 4))
    places = torch.cartesian_prod(torch.arange(3), torch.arange(4))
    squares = (places[:, None] - places) ** 2
    exponents = (squares / found.variances.flatten(3, 4)[..., None, :]).sum(-1) / -2
    bias = found.strengths.flatten(3)[..., None] * exponents.exp()
    logs = torch.stack(model(pixels, output_attentions=True).attentions, dim=1).log()
    close(bias, logs[..., 3:, 3:] - logs[..., 3:, :1])


def test_gaussian_parameters_need_a_vit_with_the_bias():
    with pytest.raises(ml.UserError, match="no Gaussian bias"):
        ml.gaussian_parameters(tiny(), noise(0))
    with pytest.raises(ml.UserError, match="Swin"):
        ml.gaussian_parameters(build("swin"), noise(0))
