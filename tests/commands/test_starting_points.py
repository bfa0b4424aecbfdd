"""`convert` with a task, and models that come inside something larger: LLaVA, or a PEFT adapter."""

import peft
import pytest
import torch
import transformers as hf

import modeling_locality as ml
from modeling_locality.transforms.processors import cropping_processor
from tests.support.files import class_folders, noise
from tests.support.models import LOCAT, SEGMENTER, SIZES, save, scramble, tiny

PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def stock(model_class=hf.ViTForImageClassification, **fields):
    return scramble(model_class(hf.ViTConfig(**SIZES, intermediate_size=8, **fields)))


@pytest.mark.parametrize(
    "labels",
    [{"id2label": ["a", "b"]}, {"id2label": {"1": "b", "0": "a"}, "num_labels": 2}, {"label2id": {"a": 0, "b": 1}}],
    ids=str,
)
def test_other_labels_give_a_new_head_that_trains(labels):
    model = ml.convert(stock(num_labels=5), **labels, **LOCAT, num_register_tokens=4)
    assert (model.config.id2label, model.config.label2id) == ({0: "a", 1: "b"}, {"a": 0, "b": 1})
    model(PIXELS, torch.tensor([0, 1])).loss.backward()
    assert model.vit.layers[0].attention.gaussian.gate.grad.all()


@pytest.mark.parametrize("asked", [{"task": "classification"}, {"num_labels": 2}, {"id2label": ["x", "y"]}], ids=str)
def test_the_sources_own_labels_keep_its_head(asked):
    source = stock(id2label={0: "x", 1: "y"})
    torch.testing.assert_close(ml.convert(source, **asked)(PIXELS).logits, source(PIXELS).logits)


def test_a_segmenter_from_a_classifier_sees_the_whole_photo(tmp_path):
    source = save(tiny(), tmp_path / "source", cropping_processor(16))
    model = ml.convert(source, task="segmentation", num_labels=3, output_dir=tmp_path / "segmenter")
    assert isinstance(model, SEGMENTER)
    photo = noise().resize((48, 16))
    assert model.image_processor(photo, return_tensors="pt").pixel_values.shape == (1, 3, 16, 48)
    segments = hf.pipeline("image-segmentation", model=str(tmp_path / "segmenter"))(photo)
    assert segments[0]["mask"].size == (48, 16)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"task": "segmentation"}, "Give `id2label` or `num_labels`"),
        ({"task": "detection"}, "one of classification, segmentation"),
        ({"num_labels": 3, "id2label": ["a", "b"]}, "`id2label` has 2"),
        ({"id2label": {1: "a", 2: "b"}}, "from 0 to 1"),
        ({"id2label": ["a", "b"], "label2id": {"a": 1, "b": 0}}, "disagrees"),
    ],
    ids=str,
)
def test_labels_that_do_not_fit_are_refused(asked, message):
    with pytest.raises(ml.UserError, match=message):
        ml.convert(tiny(), **asked)


def test_llava_gives_its_vision_tower():
    text = hf.LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    config = hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**SIZES, intermediate_size=8), text_config=text)
    llava = scramble(hf.LlavaForConditionalGeneration(config))
    expected = llava.model.vision_tower(PIXELS).pooler_output
    torch.testing.assert_close(ml.convert(llava)(PIXELS).pooler_output, expected)


def with_lora(model, **options):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("ours", [True, False])
def test_an_adapter_predicts_is_scored_and_exports(ours, tmp_path):
    names = dict(enumerate(["blue", "green", "red"]))
    if ours:
        base = ml.convert(save(stock(), tmp_path / "source"), id2label=names, **LOCAT, output_dir=tmp_path / "base")
    else:
        source = save(stock(hf.ViTModel), tmp_path / "base")
        base = hf.AutoModelForImageClassification.from_pretrained(source, id2label=names)
    model = with_lora(base, modules_to_save=["classifier"])
    scramble(model.classifier.modules_to_save)
    model.save_pretrained(tmp_path / "adapter")
    if not ours:
        assert next(ml.predict(tmp_path / "adapter", PIXELS)).labels[0].startswith("LABEL_")
        model.config.save_pretrained(tmp_path / "adapter")
    expected = model(pixel_values=PIXELS).logits.softmax(1).amax(1).tolist()
    data = class_folders(tmp_path / "data", 3, 3)
    for source in (model, tmp_path / "adapter"):
        assert [each.scores[0] for each in ml.predict(source, PIXELS)] == pytest.approx(expected, abs=1e-5)
    assert ml.evaluate(model, data)["loss"] == pytest.approx(ml.evaluate(tmp_path / "adapter", data)["loss"])
    assert any("lora" in name for name, _ in model.named_parameters())
    if ours:
        ml.export(tmp_path / "adapter", tmp_path / "onnx")
        assert [each.scores[0] for each in ml.predict(tmp_path / "onnx", PIXELS)] == pytest.approx(expected, abs=1e-4)


def test_an_adapter_without_its_base_or_its_head_is_refused(tmp_path):
    with_lora(tiny()).save_pretrained(tmp_path / "baseless")
    with pytest.raises(ml.UserError, match="names no base model"):
        ml.predict(tmp_path / "baseless", PIXELS)
    base = hf.AutoModelForImageClassification.from_pretrained(save(stock(hf.ViTModel), tmp_path / "base"))
    with_lora(base).save_pretrained(tmp_path / "headless")
    with pytest.raises(ml.UserError, match="modules_to_save"):
        ml.predict(tmp_path / "headless", PIXELS)


def test_a_gate_keeps_the_scale_that_it_was_trained_at():
    plain = ml.convert(tiny(), use_gaussian_bias=True, gaussian_bias_gate_scale=None)
    assert (plain.config.gaussian_bias_gate, plain.config.gaussian_bias_gate_scale) == (True, None)
    scaled = scramble(ml.convert(tiny(), use_gaussian_bias=True))
    again = ml.convert(scaled, use_gaussian_bias=True, gaussian_bias_gate_scale=None)
    torch.testing.assert_close(again(PIXELS).logits, scaled(PIXELS).logits)
