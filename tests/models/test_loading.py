"""`from_pretrained` with changes, and the inputs that a loaded model refuses."""

import pytest
import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification, AutoModelForSemanticSegmentation

import modeling_locality as ml
from modeling_locality.transforms.processors import cropping_processor
from tests.support.models import LOCAT, SEGMENTER, VARIANTS, build, save, tiny, tiny_processor

PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LOADERS = [AutoModelForImageClassification, ml.LocalityViTForImageClassification]


@pytest.mark.parametrize("loader", LOADERS)
def test_the_bias_is_added_without_changing_the_outputs_and_removed_again(loader, tmp_path):
    plain = tiny()
    biased = loader.from_pretrained(save(plain, tmp_path / "plain"), use_gaussian_bias=True)
    torch.testing.assert_close(biased(PIXELS).logits, plain(PIXELS).logits)
    biased.vit.layers[0].attention.gaussian.gate.data.fill_(0.01)
    assert not torch.allclose(biased(PIXELS).logits, plain(PIXELS).logits, atol=1e-3)
    folder = save(biased, tmp_path / "biased")
    assert torch.equal(loader.from_pretrained(folder)(PIXELS).logits, biased(PIXELS).logits)
    assert torch.equal(loader.from_pretrained(folder, use_gaussian_bias=False)(PIXELS).logits, plain(PIXELS).logits)


def test_a_trained_bias_gets_no_new_gate_and_no_random_blocks(tmp_path):
    save(tiny(**LOCAT, gaussian_bias_blocks=[1]), tmp_path)
    for change in ({"gaussian_bias_gate": True}, {"gaussian_bias_blocks": [1, 2]}):
        with pytest.raises(ValueError, match="no fitting weights"):
            AutoModelForImageClassification.from_pretrained(tmp_path, **change)


@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.AdamW, 5e-5), (torch.optim.SGD, 1e-3)])
def test_an_added_bias_switches_on_at_a_fine_tuning_rate(optimizer, rate, tmp_path):
    model = AutoModelForImageClassification.from_pretrained(save(tiny(), tmp_path), use_gaussian_bias=True).train()
    optimizer = optimizer(model.parameters(), rate)
    for _ in range(50):
        model(PIXELS, torch.tensor([0, 1])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    strengths = ml.gaussian_parameters(model, PIXELS).strengths
    assert strengths.min() >= 0
    assert strengths.mean() > 0.1


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("size", [24, [8, 32]], ids=["larger", "as many patches"])
def test_a_new_image_size_is_what_convert_gives(loader, size, tmp_path):
    save(tiny(**LOCAT, num_register_tokens=1), tmp_path)
    loaded, converted = loader.from_pretrained(tmp_path, image_size=size), ml.convert(tmp_path, image_size=size)
    pixels = loaded.image_processor(torch.randint(255, (3, 20, 20)).byte(), return_tensors="pt").pixel_values
    assert list(pixels.shape[2:]) == ([24, 24] if size == 24 else size)
    torch.testing.assert_close(loaded(pixels).logits, converted(pixels).logits)
    assert loaded.config.image_size == size


def test_a_backbone_can_be_cut_short(tmp_path):
    whole = tiny(num_hidden_layers=4)
    backbone = ml.LocalityViTBackbone.from_pretrained(save(whole, tmp_path), num_hidden_layers=2)
    assert backbone.out_features == ["stage2"]
    expected = whole.vit.layernorm(whole(PIXELS, output_hidden_states=True).hidden_states[2])[:, 1:]
    torch.testing.assert_close(backbone(PIXELS).feature_maps[0].flatten(2).mT, expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_runs_from_the_disk(variant, tmp_path):
    model = build(variant)
    offloaded = type(model).from_pretrained(
        save(model, tmp_path / "model"),
        device_map={model.base_model_prefix: "disk", "classifier": "cpu"},
        offload_folder=tmp_path / "offloaded",
    )
    assert next(offloaded.base_model.parameters()).is_meta
    with torch.no_grad():
        torch.testing.assert_close(offloaded(PIXELS).logits, model(PIXELS).logits)


def test_the_processor_travels_with_the_model_and_a_segmenter_drops_its_crop(tmp_path):
    source = save(tiny(), tmp_path / "source", cropping_processor(16, 0.5, image_mean=[0.1] * 3))
    for auto_class, crops in [(AutoModelForImageClassification, True), (AutoModelForSemanticSegmentation, False)]:
        auto_class.from_pretrained(source).save_pretrained(tmp_path / str(crops))
        saved = AutoImageProcessor.from_pretrained(tmp_path / str(crops))
        assert (saved.do_center_crop, saved.size["shortest_edge"], saved.image_mean[0]) == (crops, 32, 0.1)
    tiny_processor(8).save_pretrained(tmp_path / "own")
    AutoModelForImageClassification.from_pretrained(source).save_pretrained(tmp_path / "own")
    assert AutoImageProcessor.from_pretrained(tmp_path / "own").size["height"] == 8


@pytest.mark.parametrize("name", ["bool_masked_pos", "attention_mask", "head_mask", "pixel_mask"])
def test_masks_are_refused_and_not_ignored(name):
    for model in (tiny(), tiny(SEGMENTER), tiny(ml.LocalityViTBackbone), build("swin")):
        model(PIXELS, **{name: None})
        with pytest.raises(ValueError, match=name):
            model(PIXELS, **{name: torch.ones(2, 16, dtype=torch.bool)})


@pytest.mark.parametrize(("dtype", "expected"), [("auto", torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_transformers_own_arguments_work_beside_ours(dtype, expected, tmp_path):
    changes = {"use_gaussian_bias": True, "image_size": 24, "num_labels": 5, "ignore_mismatched_sizes": True}
    model = LOADERS[1].from_pretrained(save(tiny(), tmp_path), dtype=dtype, attn_implementation="eager", **changes)
    assert {parameter.dtype for parameter in model.parameters()} == {expected}
    assert (model(PIXELS).logits.shape, model.config._attn_implementation) == ((2, 5), "eager")
    with pytest.raises(Exception, match="`image_size`"):
        LOADERS[1].from_pretrained(tmp_path, image_size=2)


def test_saving_over_another_model_replaces_its_processor(tmp_path):
    source = save(tiny(), tmp_path / "source")
    LOADERS[1].from_pretrained(source, image_size=32).save_pretrained(tmp_path / "out")
    LOADERS[1].from_pretrained(source).save_pretrained(tmp_path / "out")
    assert AutoImageProcessor.from_pretrained(tmp_path / "out").size["height"] == 16


@pytest.mark.parametrize("loader", LOADERS)
def test_an_added_bias_takes_the_gate_scale_that_is_given(loader, tmp_path):
    model = loader.from_pretrained(save(tiny(), tmp_path), use_gaussian_bias=True, gaussian_bias_gate_scale=10)
    assert model.vit.layers[0].attention.gaussian.gate_scale == 10
