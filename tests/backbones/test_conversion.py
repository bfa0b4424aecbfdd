import json
import logging

import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from modeling_locality import analyze, convert
from modeling_locality.backbones.conversion import convert_checkpoint
from modeling_locality.core.compat import replaced
from modeling_locality.core.errors import UserError
from modeling_locality.tasks.registry import TASKS
from tests.support.files import noise
from tests.support.models import SIZES, save, scramble, tiny

WIDE = {"intermediate_size": 32, **SIZES}
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
SOURCES = {
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**WIDE, qkv_bias=False)),
    "vit-classifier": lambda: hf.ViTForImageClassification(hf.ViTConfig(**WIDE, id2label={0: "a", 1: "b", 2: "c"})),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**SIZES)),
    "dinov2-swiglu-classifier": lambda: hf.Dinov2ForImageClassification(hf.Dinov2Config(**SIZES, use_swiglu_ffn=True)),
    "registers-classifier": lambda: hf.Dinov2WithRegistersForImageClassification(hf.Dinov2WithRegistersConfig(**SIZES)),
    "swin-classifier": lambda: hf.SwinForImageClassification(
        hf.SwinConfig(image_size=16, patch_size=1, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=2)
    ),
    "clip-tower": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**WIDE)),
    "clip-projection": lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**WIDE)),
}


def relative(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("options", [{}, {"use_gaussian_bias": True}], ids=["plain", "gated"])
@torch.no_grad()
def test_transformers_models_keep_their_outputs(name, options, tmp_path):
    source = scramble(SOURCES[name]())
    source.save_pretrained(tmp_path)
    model = convert(tmp_path, **options)
    assert type(model).__name__.endswith("ForImageClassification" if "classifier" in name else "ViTModel")
    flags = {"interpolate_pos_encoding": True} if name.startswith(("vit", "clip")) else {}
    for size in ((16, 16), (8, 28)):
        pixels = torch.randn(2, 3, *size)
        if "classifier" in name:
            assert model.config.id2label == source.config.id2label
            assert relative(model(pixels).logits, source(pixels, **flags).logits) < 1e-5
        elif "clip" in name:
            expected = getattr(source, "vision_model", source)(pixels, **flags).pooler_output
            assert relative(model(pixels).pooler_output, expected) < 1e-5
        else:
            assert relative(model(pixels).last_hidden_state, source(pixels, **flags).last_hidden_state) < 1e-5


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"reg_tokens": 2, "init_values": 0.1},
        {"reg_tokens": 2, "no_embed_class": True},
        {"pre_norm": True, "act_layer": "quick_gelu"},
        {"global_pool": "prr"},
        {"global_pool": "avg", "fc_norm": False},
        {"global_pool": "avg"},
        {"fc_norm": True, "qk_norm": True},
        {"global_pool": "avg", "class_token": False},
        {"global_pool": "avg", "class_token": False, "reg_tokens": 2},
        {"global_pool": "avg", "class_token": False, "reg_tokens": 1, "no_embed_class": True},
        {"global_pool": "map", "class_token": False},
        {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU},
    ],
    ids=str,
)
@torch.no_grad()
def test_timm_models_keep_their_outputs(variant):
    source = scramble(timm.models.VisionTransformer(**TIMM, dynamic_img_size=True, **variant))
    model = convert(source)
    for size in ((16, 16), (8, 28)):
        assert relative(model(pixels := torch.randn(2, 3, *size)).logits, source(pixels)) < 1e-5


@torch.no_grad()
def test_a_timm_folder_and_a_timm_wrapper_bring_labels_and_preprocessing(tmp_path):
    source = scramble(timm.create_model("vit_tiny_patch16_224", **TIMM))
    timm.models._hub.save_for_hf(source, tmp_path, {"label_names": ["a", "b", "c"]}, TIMM, safe_serialization=True)
    pixels = torch.randn(1, 3, 16, 16)
    sizes = {name: value for name, value in TIMM.items() if name != "num_classes"}
    wrapped = hf.TimmWrapperForImageClassification.from_pretrained(tmp_path, model_args=sizes)
    for given in (tmp_path, wrapped):
        conversion = convert_checkpoint(given, {})
        assert conversion.model.config.id2label[2] == "c"
        assert relative(conversion.model(pixels).logits, source(pixels)) < 1e-5
        assert conversion.model.image_processor.image_mean == (0.5, 0.5, 0.5)
        assert conversion.model.image_processor.crop_size["height"] == 16


def test_a_whole_clip_gives_its_tower_and_says_what_was_dropped(caplog):
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    assert convert(hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=WIDE))).config.use_pre_layernorm
    convert(SOURCES["vit"]())
    assert "the text tower" in caplog.text
    assert "tanh pooler" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hf.ResNetModel(hf.ResNetConfig(depths=[1], hidden_sizes=[8])), "resnet"),
        (lambda: timm.models.VisionTransformer(**TIMM, scale_attn_norm=True), "left over"),
        (lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE, use_gated_mlp=True)), "outputs differ"),
        (lambda: timm.models.VisionTransformer(**TIMM, global_pool="max"), "`max` pooling"),
        (lambda: timm.models.VisionTransformer(**TIMM, act_layer="mish"), "outputs differ"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        convert(scramble(make()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qkv_bias": False}, "left over"),
        ({"layerscale_value": 1.0}, "left random"),
        ({"pooling": "cls_mean"}, "trained on `cls` pooling.*--pooling cls_mean"),
        ({"num_attention_heads": 4}, "cannot become 4"),
        ({"poling": "prr"}, "Did you mean 'pooling'"),
        ({"pooling": "max"}, "must be one of"),
    ],
)
def test_options_that_would_lose_or_invent_weights_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        convert(tiny(use_gaussian_bias=True), **options)


def test_a_pooling_of_another_width_needs_a_new_head():
    source = tiny(pooling="cls_mean")
    with pytest.raises(UserError, match="trained on `cls_mean` pooling"):
        convert(source, pooling="prr")
    names = list(source.config.id2label.values())
    retrainable = convert_checkpoint(source, {"pooling": "prr"}, TASKS["classification"].head, names).model
    assert retrainable.classifier.in_features == source.config.hidden_size


def test_a_file_that_lacks_a_tensor_is_refused(tmp_path):
    SOURCES["dinov2"]().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["embeddings.position_embeddings"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="left random"):
        convert(tmp_path)


def test_new_gates_get_gradients():
    model = convert(tiny(), use_gaussian_bias=True)
    model(torch.randn(2, 3, 16, 16), labels=torch.tensor([0, 1])).loss.backward()
    first = model.vit.layers[0].attention.gaussian.gate
    assert not first.any()
    assert first.grad.all()


def test_new_registers_move_the_outputs_and_that_is_reported(caplog):
    caplog.set_level(logging.WARNING)
    conversion = convert_checkpoint(
        tiny(register_position_embeddings=True, num_register_tokens=1), {"num_register_tokens": 4}
    )
    assert conversion.drift["logits"] > 1e-3
    assert "Relative change" in caplog.text
    assert len(conversion.model.vit.embeddings.register_tokens[0].unique(dim=0)) == 4


def test_another_image_size_resizes_the_position_table():
    source, pixels = tiny(), torch.randn(1, 3, 32, 24)
    model = convert(source, image_size=[32, 24])
    assert model.vit.embeddings.position_embeddings.shape[1] == 1 + 8 * 6
    torch.testing.assert_close(model(pixels).logits, source(pixels).logits)


def test_the_command_saves_the_preprocessing_and_overwrites_nothing(cli, tmp_path):
    theirs = hf.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})
    source = save(SOURCES["dinov2"](), tmp_path / "source", theirs)
    cli("convert", source, "--output-dir", tmp_path / "ours", "--use_gaussian_bias", "--pooling", "prr")
    ours, photo = hf.AutoImageProcessor.from_pretrained(tmp_path / "ours"), noise(size=(30, 47))
    torch.testing.assert_close(*(each(photo, return_tensors="pt").pixel_values for each in (ours, theirs)))
    assert hf.AutoModel.from_pretrained(tmp_path / "ours").config.gaussian_bias_gate
    assert "already holds a model" in cli("convert", source, "--output_dir", source, status=2)


def test_a_converted_model_carries_its_preprocessing(tmp_path):
    theirs = hf.ViTImageProcessor(size={"height": 24, "width": 24})
    model = convert(save(SOURCES["vit"](), tmp_path / "source", theirs))
    assert analyze(model, [noise()]).to_dict()["grid"] == [6, 6]
    model.save_pretrained(tmp_path / "ours")
    assert hf.AutoImageProcessor.from_pretrained(tmp_path / "ours").image_mean == (0.5, 0.5, 0.5)


class Payload:
    def __reduce__(self):
        return print, ("code ran",)


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "locatvit_tiny"},
        {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": {}},
        {"model_type": "vit", **WIDE},
    ],
)
def test_a_pickle_never_runs(config, cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
    assert "code ran\n" not in cli("convert", tmp_path, "--output_dir", tmp_path / "out", status=2)


def test_remote_code_never_runs(cli, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "other", "auto_map": {"AutoConfig": "code.Config"}})
    )
    (tmp_path / "code.py").write_text("print('code ran')")
    assert "code ran" not in cli("analyze", tmp_path, status=2)


@pytest.mark.parametrize("name", ["vit", "vit-registers", "rope", "jumbo", "swin"])
@torch.no_grad()
def test_the_authors_outputs(name, shared):
    folder = shared / "reference/locat" / name
    model, expected = convert(folder), load_file(folder / "expected.safetensors")
    sizes = {key.partition(".")[0] for key in expected}
    assert sizes
    for size in sizes:
        pixels = expected[f"{size}.pixel_values"].float()
        for implementation in ("sdpa", "eager"):
            model.set_attn_implementation(implementation)
            states = expected[f"{size}.last_hidden_state"]
            torch.testing.assert_close(
                model.base_model(pixels).last_hidden_state.view_as(states), states, atol=3e-6, rtol=0
            )
            torch.testing.assert_close(model(pixels).logits, expected[f"{size}.logits"], atol=3e-6, rtol=0)


def test_a_published_checkpoint_without_model_args_takes_its_architectures_sizes(tmp_path):
    state = timm.create_model("vit_tiny_patch16_224", depth=1, num_classes=4).state_dict()
    for name, rows in (("log_var", 2), ("log_alpha", 1)):
        state |= {
            f"blocks.0.attn.gaug.{name}.weight": torch.zeros(rows, 64),
            f"blocks.0.attn.gaug.{name}.bias": torch.zeros(rows),
        }
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "locatvit_tiny", "num_classes": 4, "pretrained_cfg": {}}')
    config = convert(tmp_path).config
    assert (config.num_attention_heads, config.grid, config.pooling, config.gaussian_bias_gate) == (
        3,
        (14, 14),
        "prr",
        False,
    )


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-small",
        "facebook/dinov2-base",
        "facebook/dinov2-with-registers-small",
        "google/vit-base-patch16-224",
    ],
)
def test_pretrained_models_keep_their_outputs(name):
    is_vit = name.startswith("google")
    source = (hf.AutoModelForImageClassification if is_vit else hf.AutoModel).from_pretrained(name)
    for options in ({}, {"use_gaussian_bias": True}):
        model = convert(name, **options)
        for size in ((224, 224), (112, 336)):
            pixels = torch.randn(1, 3, *size)
            with torch.no_grad():
                expected = source(pixels, **{"interpolate_pos_encoding": True} if is_vit else {})[0]
                error = relative(model(pixels)[0], expected)
            print(f"{name} {options} {size}: {error:.1e}")
            assert error < 1e-4
    model(pixels[..., :56, :56])[0].square().sum().backward()
    # A classifier that reads CLS alone takes nothing from the last block's patch queries.
    assert all(layer.attention.gaussian.gate.grad.any() for layer in model.base_model.layers[: -1 if is_vit else None])


def test_a_source_whose_logits_alone_differ_is_refused():
    source = scramble(SOURCES["vit-classifier"]())
    source.classifier.register_forward_hook(lambda module, inputs, logits: logits.tanh())
    with pytest.raises(UserError, match="in the logits"):
        convert(source)


def test_only_a_drift_that_was_measured_is_logged(caplog):
    caplog.set_level(logging.INFO, "modeling_locality")
    assert convert_checkpoint(tiny(), {}).drift is None
    assert "Relative change" not in caplog.text
    drift = convert_checkpoint(scramble(SOURCES["dinov2"]()).bfloat16(), {}).drift
    assert 0 < drift["pooled vector"] < 0.1
    assert f"pooled vector {drift['pooled vector']:.2g}" in caplog.text


def precision_settings():
    backends = torch.backends
    owners = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    return [owner.fp32_precision for owner in owners]


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["global", "matmul"])
def test_the_check_runs_at_full_precision_and_restores_the_settings(owner):
    def round_like_tf32(module, inputs, output):
        return output if set(precision_settings()) == {"ieee"} else output.bfloat16().float()

    original = precision_settings()
    source = scramble(SOURCES["vit-classifier"]())
    source.vit.embeddings.patch_embeddings.projection.register_forward_hook(round_like_tf32)
    with replaced(owner, "fp32_precision", "tf32"):
        chosen = precision_settings()
        with torch.autocast("cpu", torch.bfloat16):
            assert convert_checkpoint(source, {}).drift["patch tokens"] < 1e-5
        with pytest.raises(UserError, match="outputs differ"):
            convert(scramble(timm.models.VisionTransformer(**TIMM, act_layer="mish")))
        assert precision_settings() == chosen
    assert precision_settings() == original


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_source_on_cuda_converts_and_stays_there():
    source = scramble(hf.ViTModel(hf.ViTConfig(num_hidden_layers=1)), std=0.02).cuda()
    conversion = convert_checkpoint(source, {})
    assert conversion.drift["patch tokens"] < 1e-4
    assert source.device.type == "cuda"
    assert conversion.model.device.type == "cpu"
