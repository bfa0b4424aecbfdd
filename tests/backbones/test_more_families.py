"""SigLIP, DINOv3, distilled DeiT, MAE and CLIP's projection, each against its source."""

import pytest
import timm
import torch
import transformers as hf

import modeling_locality as ml
from tests.support.families import TEXT, TIMM, WIDE
from tests.support.files import mask_folders, noise
from tests.support.models import save, scramble
from tests.support.processes import run_without_package

ANY_SIZE = {"interpolate_pos_encoding": True}
DECODER = {"decoder_hidden_size": 8, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1}
GATED = {"use_gated_mlp": True, "hidden_act": "silu", "mlp_bias": False, "rope_theta": 30.0}


def mae(model, pixels):
    model.config.mask_ratio = 0.0
    outputs = model.vit(pixels, **ANY_SIZE)
    order = torch.nn.functional.pad(outputs.ids_restore + 1, (1, 0))
    return {"last_hidden_state": outputs.last_hidden_state.take_along_dim(order[..., None], 1)}


# Each source, and what it computes under the names of our outputs.
SOURCES = {
    "siglip": (
        lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=WIDE)),
        lambda model, pixels: model.vision_model(pixels, **ANY_SIZE),
    ),
    "siglip-without-head": (
        lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**WIDE, vision_use_head=False)),
        lambda model, pixels: model(pixels, **ANY_SIZE),
    ),
    "siglip-classifier": (
        lambda: hf.SiglipForImageClassification(hf.SiglipConfig(text_config=TEXT, vision_config=WIDE, num_labels=3)),
        lambda model, pixels: model(pixels, **ANY_SIZE),
    ),
    "dinov3": (lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE)), lambda model, pixels: model(pixels)),
    "dinov3-gated": (
        lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE, **GATED, num_register_tokens=2)),
        lambda model, pixels: model(pixels),
    ),
    "deit": (
        lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**WIDE, num_labels=3)),
        lambda model, pixels: {"logits": model(pixels, **ANY_SIZE).logits},
    ),
    "deit-one-classifier": (
        lambda: hf.DeiTForImageClassification(hf.DeiTConfig(**WIDE, num_labels=3)),
        lambda model, pixels: model(pixels, **ANY_SIZE),
    ),
    "timm-deit": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", **TIMM, num_classes=3, dynamic_img_size=True),
        lambda model, pixels: {"logits": model(pixels)},
    ),
    "timm-deit-encoder": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", **TIMM, num_classes=0, dynamic_img_size=True),
        lambda model, pixels: {"last_hidden_state": model.forward_features(pixels)},
    ),
    "timm-no-cls": (
        lambda: timm.models.VisionTransformer(
            **TIMM, num_classes=0, dynamic_img_size=True, class_token=False, global_pool="avg", qk_norm=True
        ),
        lambda model, pixels: {"last_hidden_state": model.forward_features(pixels), "pooler_output": model(pixels)},
    ),
    "mae": (lambda: hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**WIDE, **DECODER)), mae),
    "clip": (
        lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**WIDE, projection_dim=5)),
        lambda model, pixels: {"image_embeds": model(pixels, **ANY_SIZE).image_embeds},
    ),
}
FAMILIES = ("siglip", "dinov3-gated", "deit", "timm-no-cls", "mae", "clip")


@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_every_output_is_the_sources(name):
    make, run = SOURCES[name]
    source = scramble(make())
    model = ml.convert(source, use_gaussian_bias=True)
    for size in ((16, 16), (8, 28)):
        pixels = torch.randn(2, 3, *size)
        expected, actual = dict(run(source, pixels)), model(pixels)
        assert expected
        torch.testing.assert_close({key: actual[key] for key in expected}, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_trains_as_a_segmenter_with_no_idle_weights(name, tmp_path, blank_plots):
    keys = {"max_steps": 2, "crop_size": 16, "locality_images": 0, "trainable_blocks": 2}
    data, source = mask_folders(tmp_path / "data"), save(ml.convert(scramble(SOURCES[name][0]())), tmp_path / "source")
    run = ml.train("segmentation/finetune", model=source, data=data, output_dir=tmp_path / "run", **keys)
    model = hf.AutoModelForSemanticSegmentation.from_pretrained(run.folder)
    model(torch.randn(1, 3, 16, 16)).logits.sum().backward()
    assert run.results["eval_mean_iou"] > 0
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.slow
@torch.no_grad()
def test_each_loads_as_remote_code_without_the_package(tmp_path):
    pixels, expected = torch.randn(1, 3, 12, 20), {}
    for name in FAMILIES:
        model = ml.convert(scramble(SOURCES[name][0]()), output_dir=tmp_path / name, readout_smoothing=0.5)
        expected[name] = dict(model.base_model(pixels))
    torch.save((pixels, expected), tmp_path / "expected.pt")
    code = f"""
import torch, transformers
pixels, expected = torch.load({str(tmp_path / "expected.pt")!r})
for name, outputs in expected.items():
    model = transformers.AutoModel.from_pretrained({str(tmp_path)!r} + "/" + name, trust_remote_code=True)
    torch.testing.assert_close(dict(model(pixels)), outputs)
    print(name)
"""
    assert set(FAMILIES) <= set(run_without_package(code).split())


def test_siglips_pooling_head_is_the_default_query_with_or_without_registers():
    source = scramble(SOURCES["siglip"][0]())
    theirs, ours = (ml.attention_maps(model, noise()).maps for model in (source, ml.convert(source)))
    torch.testing.assert_close(ours, theirs)
    with_register = ml.attention_maps(ml.convert(source, num_register_tokens=1), noise()).maps
    assert with_register.shape == theirs.shape
    assert (with_register.sum((2, 3)) < 1).all()


def test_another_pooling_drops_the_pooling_head_and_says_so(caplog):
    model = ml.convert(scramble(SOURCES["siglip"][0]()), pooling="mean")
    assert model.pooler is None
    assert "Dropped the attention-pooling head" in caplog.text
    with pytest.raises(ml.UserError, match="Without a class token"):
        ml.convert(model, pooling="prr")


@pytest.mark.download
@torch.no_grad()
def test_pretrained_siglip_keeps_its_outputs():
    name, pixels = "google/siglip-base-patch16-224", torch.rand(1, 3, 224, 224) * 2 - 1
    expected, actual = hf.SiglipVisionModel.from_pretrained(name)(pixels), ml.convert(name)(pixels)
    print({key: float((actual[key] - expected[key]).abs().max()) for key in expected})
    torch.testing.assert_close(dict(actual), dict(expected), atol=1e-4, rtol=0)


def test_clips_projection_changes_nothing_for_those_who_do_not_read_it():
    source, pixels = scramble(SOURCES["clip"][0]()), torch.randn(1, 3, 16, 16)
    _, pooled = ml.convert(source)(pixels, return_dict=False)
    assert pooled.shape == (1, 16)
    assert ml.convert(source, pooling="cls_mean")(pixels).pooler_output.shape == (1, 32)
