import copy

import datasets
import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

from modeling_locality import LocalityImageProcessor, LocalityViTModel, analyze
from modeling_locality.backbones import hooks
from modeling_locality.core.errors import UserError
from modeling_locality.reports.gallery import map_extent
from tests.support.families import TEXT, TIMM, WIDE
from tests.support.files import noise, write_images
from tests.support.formulas import assert_metrics, naive_metrics
from tests.support.models import LOCAT, SIZES, save, scramble, tiny, tiny_processor

FAMILIES = {
    "ours": (lambda: tiny(**LOCAT, num_register_tokens=2), 3),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**WIDE)), 1),
    "deit": (lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**WIDE)), 2),
    "beit": (lambda: hf.BeitModel(hf.BeitConfig(**WIDE, use_relative_position_bias=True)), 1),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**SIZES)), 1),
    "registers": (lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**SIZES)), 5),
    "dinov3": (lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE, num_register_tokens=2)), 3),
    "clip-tower": (lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**WIDE)), 1),
    "clip": (lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=WIDE)), 1),
    "siglip": (lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=WIDE)), 0),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("grid", [(4, 4), (2, 8)])
def test_every_family_equals_a_naive_eager_computation(family, grid):
    make, prefix = FAMILIES[family]
    model, pixels = scramble(make()), torch.randn(5, 3, grid[0] * 4, grid[1] * 4)
    result = analyze(model, pixels, batch_size=2).to_dict()
    assert (result["num_images"], result["grid"], result["num_prefix_tokens"]) == (5, list(grid), prefix)
    model.set_attn_implementation("eager")
    flags = {} if "dino" in family or family == "registers" else {"interpolate_pos_encoding": True}
    with torch.no_grad():
        tower = getattr(model, "vision_model", model)
        outputs = tower(
            pixels, output_attentions=True, output_hidden_states=True, tie_last_hidden_states=False, **flags
        )
    assert_metrics(result, naive_metrics(outputs.attentions, outputs.hidden_states[1:], grid, prefix, 4))
    assert prefix or result["cls_patch_cosine"] == [None, None]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_from_a_folder(family, tmp_path):
    model = scramble(FAMILIES[family][0]())
    folder = save(model, tmp_path, hf.ViTImageProcessor(size={"height": 16, "width": 16}))
    expected = analyze(model, [noise()], image_processor=hf.AutoImageProcessor.from_pretrained(folder))
    assert analyze(folder, [noise()]).to_dict()["mad"] == expected.to_dict()["mad"]


@pytest.mark.parametrize(
    ("name", "options", "prefix"),
    [
        ("vit_tiny_patch16_224", {"reg_tokens": 2}, 3),
        ("deit_tiny_distilled_patch16_224", {}, 2),
        ("vit_base_patch16_siglip_224", {}, 0),
        ("vit_small_patch16_rope_224", {}, 1),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_timm_models(name, options, prefix, wrapped):
    if wrapped:
        model = hf.TimmWrapperModel(hf.TimmWrapperConfig(architecture=name, model_args=TIMM | options))
    else:
        model = timm.create_model(name, **TIMM, **options)
    inner, pixels = getattr(scramble(model), "timm_model", model), torch.randn(3, 3, 16, 16)
    result = analyze(model, pixels).to_dict()
    attentions, states = [], []
    for block in inner.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_pre_hook(lambda _, inputs: attentions.append(inputs[0].detach()))
        block.register_forward_hook(lambda _, __, output: states.append(output.detach()))
    inner(pixels)
    assert_metrics(result, naive_metrics(attentions, states, (4, 4), prefix, 4))
    assert analyze(model, [noise(size=(30, 40))]).to_dict()["grid"] == [4, 4]
    assert not inner.blocks[0].attn.fused_attn


@pytest.mark.parametrize("size", [(32, 32), (20, 40)], ids=["whole-windows", "padded"])
def test_swin_distances_are_true_image_distances(size):
    config = hf.SwinConfig(image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
    model, pixels = scramble(hf.SwinModel(config)), torch.randn(2, 3, *size)
    result = analyze(model, pixels).to_dict()
    model.set_attn_implementation("eager")
    blocks, maps = [block for stage in model.encoder.layers for block in stage.blocks], []
    for block in blocks:
        block.attention.register_forward_hook(lambda _, __, output: maps.append(output[1].detach()))
    model(pixels)
    for layer, (block, attention) in enumerate(zip(blocks, maps, strict=True)):
        # Send each token's own coordinates through Swin's padding, shift and partition.
        pitch = 2 * 2 ** (layer // 2)
        rows, columns = size[0] // pitch, size[1] // pitch
        places = torch.stack(
            [*torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"), torch.ones(rows, columns)], -1
        )
        padded = block.maybe_pad(places[None], rows, columns)[0]
        windows = (
            hf.models.swin.modeling_swin.window_partition(block.cyclic_shift(padded), 4).view(-1, 16, 3).repeat(2, 1, 1)
        )
        weights = attention * windows[:, None, None, :, 2]
        distance = (
            weights / weights.sum(-1, keepdim=True) * torch.cdist(*[windows[..., :2] * pitch] * 2)[:, None]
        ).sum(-1)
        expected = distance.transpose(0, 1)[:, windows[..., 2] > 0].mean(1)
        assert result["mad_pixels"][layer] == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.ResNetModel(hf.ResNetConfig(depths=[1], hidden_sizes=[8])),
        lambda: hf.Swinv2Model(hf.Swinv2Config(depths=[1], num_heads=[1])),
        lambda: timm.create_model("test_resnet"),
        lambda: torch.nn.Linear(2, 2),
    ],
)
def test_a_model_that_cannot_be_observed_is_refused(make):
    with pytest.raises(UserError, match="Cannot analyse"):
        analyze(make(), torch.randn(1, 3, 16, 16))


def test_an_unknown_prefix_is_refused():
    model = timm.create_model("vit_tiny_patch16_224", **TIMM, reg_tokens=2)
    model.num_prefix_tokens = 1
    with pytest.raises(UserError, match="19 tokens"):
        analyze(model, torch.randn(1, 3, 16, 16))


def test_the_model_is_left_as_it_was_even_after_an_error():
    model = tiny(**LOCAT, drop_path_rate=0.5).train()
    model.vit.layers[0].eval()
    modes = [module.training for module in model.modules()]
    pixels = torch.randn(2, 3, 16, 16)
    random_state = torch.get_rng_state()
    analyze(model, pixels)
    with pytest.raises(UserError, match="cannot run on"):
        analyze(model, pixels[:, :2])
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == modes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_gaussian_term_is_seen():
    model, pixels = tiny(**LOCAT), torch.randn(2, 3, 16, 16)
    strong = copy.deepcopy(model)
    strong.vit.layers[0].attention.gaussian.strength.bias.data.fill_(50)
    before, after = (analyze(each, pixels).to_dict() for each in (model, strong))
    assert max(after["mad"][0]) < 0.05 < min(before["mad"][0])
    assert min(after["gaussian_strength"][0]) > 45


def test_a_planted_outlier_is_found_at_its_row_and_column():
    model = tiny(LocalityViTModel, num_register_tokens=2)

    def plant(_, __, states):
        states = torch.nn.functional.normalize(states, dim=-1)
        states[:, 3 + 1 * 8 + 6] *= 20
        return states

    model.layers[1].register_forward_hook(plant)
    result = analyze(model, torch.randn(3, 3, 8, 32))
    assert result.to_dict()["max_outlier_fraction"] == 1 / 16
    assert np.argwhere(result.outlier_places[1]).tolist() == [[1, 6]]


def test_maps_line_up_with_the_cropped_photo():
    photo = np.zeros((480, 640, 3), np.uint8)
    photo[40:70, 500:530] = 255
    processor = LocalityImageProcessor(
        size={"shortest_edge": 256}, do_center_crop=True, crop_size=230, image_mean=0, image_std=1
    )
    model = tiny(LocalityViTModel, patch_size=16)
    model.embeddings.projection.weight.data.abs_()
    result = analyze(model, [Image.fromarray(photo)], image_processor=processor)
    sample, (_, right, bottom, _) = result.samples[0], map_extent(result.layouts[0])
    marker = np.argwhere(sample.photo[..., 0] > 128).mean(0)
    peak = (np.array(np.unravel_index(sample.norms[0].argmax(), (14, 14))) + 0.5) * [bottom / 14, right / 14]
    assert (right, bottom) == (224, 224)
    assert np.abs(marker - peak).max() < 16
    assert np.abs(marker - [55 * 256 / 480 - 13, 515 * 256 / 480 - 55.5]).max() < 2


def test_all_forms_of_data_agree(tmp_path):
    model, processor, photos = tiny(), tiny_processor(), [noise(seed) for seed in range(3)]
    inputs = processor(photos, return_tensors="pt")
    expected = analyze(model, inputs.pixel_values).to_dict()["mad"]
    table = datasets.Dataset.from_dict({"img": photos})
    for data in (photos, inputs, table, table.to_iterable_dataset(), write_images(tmp_path, "0.png", "1.png", "2.png")):
        np.testing.assert_allclose(
            analyze(model, data, image_processor=processor).to_dict()["mad"], expected, atol=1e-6
        )


def test_intervals_bracket_the_figure_and_shrink_with_more_images():
    model, pixels = tiny(), torch.randn(128, 3, 16, 16)
    few, many = (analyze(model, pixels[:count], batch_size=64).to_dict() for count in (8, 128))
    low, high = many["intervals"]["mean_entropy"]
    assert low < many["mean_entropy"] < high
    assert high - low < np.ptp(few["intervals"]["mean_entropy"]) / 2
    assert analyze(model, pixels[:1]).to_dict()["intervals"]["min_mad"] is None


def test_too_many_tokens_are_refused_before_any_attention(monkeypatch):
    monkeypatch.setattr(hooks, "MAX_TOKENS", 15)
    with pytest.raises(UserError, match="16 patches"):
        analyze(tiny(), torch.randn(1, 3, 16, 16))


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "prefix", "patch", "outliers"),
    [
        ("facebook/dinov2-base", 1, 14, (0.008, 0.03)),
        ("facebook/dinov2-with-registers-small", 5, 14, (0, 0.001)),
        ("google/vit-base-patch16-224", 1, 16, (0.03, 0.09)),
    ],
)
def test_pretrained_models_on_real_photos(name, prefix, patch, outliers, shared):
    photos = [Image.open(path) for path in sorted((shared / "data/coco-sample/images").iterdir())[:6]]
    result = analyze(name, photos).to_dict()
    pixels = hf.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt").pixel_values
    with torch.no_grad():
        model = hf.AutoModel.from_pretrained(name, attn_implementation="eager")
        outputs = model(pixels, output_attentions=True, output_hidden_states=True, tie_last_hidden_states=False)
    assert_metrics(
        result, naive_metrics(outputs.attentions, outputs.hidden_states[1:], [224 // patch] * 2, prefix, patch), 1e-4
    )
    assert outliers[0] <= result["max_outlier_fraction"] <= outliers[1]
