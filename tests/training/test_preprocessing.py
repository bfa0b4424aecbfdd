"""A model has one preprocessing: the one that it is trained and evaluated with is the one that it is saved with."""

import pytest
import torch
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    BitImageProcessor,
    TimmWrapperConfig,
    Trainer,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessor,
    default_data_collator,
    pipeline,
)

from modeling_locality import CutMixCollator, LocalityImageProcessor, LocalityTrainer, SegmentationCollator
from tests.support.files import noise, read_json
from tests.support.models import SEGMENTER, SIZES, save, tiny

PHOTOS = [noise(index, size=(30, 21)) for index in range(3)]
ROWS = [{"image": photo, "label": index} for index, photo in enumerate(PHOTOS)]
CROPPING = {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": {"height": 16, "width": 16}}

pytestmark = pytest.mark.parametrize("trainer_class", [Trainer, LocalityTrainer])


def with_mean(mean, processor_class=LocalityImageProcessor):
    return processor_class(size={"height": 16, "width": 16}, image_mean=[mean] * 3, image_std=[1.0] * 3)


def make_trainer(trainer_class, folder, model, collator, **options):
    trainer = trainer_class(model, TrainingArguments(folder, use_cpu=True), collator, **options)
    if trainer_class is Trainer:
        collator.attach(trainer)
    return trainer


def assert_predicts_with(trainer, processor):
    expected = trainer.model.eval()(**processor(PHOTOS, return_tensors="pt")).logits
    torch.testing.assert_close(torch.from_numpy(trainer.predict(ROWS).predictions), expected)


@pytest.mark.parametrize(("own", "trainers", "expected"), [(0.1, 0.2, 0.1), (None, 0.2, 0.2), (None, None, 0.3)])
def test_the_collators_processor_wins_over_the_trainers_and_the_models(
    tmp_path, trainer_class, own, trainers, expected
):
    model = AutoModelForImageClassification.from_pretrained(save(tiny(), tmp_path / "source", with_mean(0.3)))
    collator = CutMixCollator(image_processor=own and with_mean(own))
    trainer = make_trainer(trainer_class, tmp_path, model, collator, processing_class=trainers and with_mean(trainers))
    assert_predicts_with(trainer, with_mean(expected))
    batch = collator.training_batch([{"image": torch.zeros(3, 9, 9, dtype=torch.uint8), "label": 2}])
    torch.testing.assert_close(batch["pixel_values"], torch.full((1, 3, 16, 16), -expected))
    assert batch["labels"].tolist() == [pytest.approx([0, 0, 1])]
    trainer.save_model(tmp_path / "by_trainer")
    model.save_pretrained(tmp_path / "by_model")
    for name in ("by_trainer", "by_model"):
        assert read_json(tmp_path / name / "preprocessor_config.json")["image_mean"] == [expected] * 3


def test_the_models_processor_follows_the_crop_size(tmp_path, trainer_class):
    model = tiny()
    model.image_processor = with_mean(0.3)
    trainer = make_trainer(trainer_class, tmp_path, model, CutMixCollator(crop_size=8))
    assert_predicts_with(trainer, LocalityImageProcessor(size=8, image_mean=[0.3] * 3, image_std=[1.0] * 3))


def test_a_stock_model_keeps_its_stock_processor(tmp_path, trainer_class):
    processor = with_mean(0.3, ViTImageProcessor)
    folder = save(ViTForImageClassification(ViTConfig(num_labels=3, **SIZES)), tmp_path / "source", processor)
    trainer = make_trainer(trainer_class, tmp_path, ViTForImageClassification.from_pretrained(folder), CutMixCollator())
    assert_predicts_with(trainer, processor)
    trainer.save_model()
    assert AutoImageProcessor.from_pretrained(tmp_path).to_dict() == processor.to_dict()


@pytest.mark.parametrize("is_given", [False, True])
def test_timms_processor(tmp_path, trainer_class, is_given):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 12, "depth": 1}
    preprocessing = {"input_size": (3, 16, 16), "mean": (0.2, 0.3, 0.4), "crop_pct": 0.8}
    config = TimmWrapperConfig(architecture="vit_tiny_patch16_224", model_args=sizes, num_labels=3)
    config.pretrained_cfg = preprocessing | {"std": (0.5, 0.5, 0.5), "interpolation": "bicubic"}
    AutoModelForImageClassification.from_config(config).save_pretrained(tmp_path / "source")
    model = AutoModelForImageClassification.from_pretrained(tmp_path / "source")
    processor = AutoImageProcessor.from_pretrained(tmp_path / "source")
    collator = CutMixCollator(image_processor=processor if is_given else None)
    trainer = make_trainer(trainer_class, tmp_path / "run", model, collator, train_dataset=ROWS)
    trainer.train()
    assert_predicts_with(trainer, processor)
    batch = collator.training_batch([{"image": torch.zeros(3, 9, 9, dtype=torch.uint8), "label": 2}])
    assert batch["pixel_values"][0, :, 0, 0].tolist() == pytest.approx([-0.4, -0.6, -0.8])
    trainer.save_model()
    assert_predicts_with(trainer, AutoImageProcessor.from_pretrained(tmp_path / "run"))


@pytest.mark.parametrize("processor_class", [LocalityImageProcessor, BitImageProcessor])
@pytest.mark.parametrize("owner", ["collator", "trainer", "checkpoint"])
def test_a_segmenter_is_never_saved_with_a_crop(tmp_path, trainer_class, owner, processor_class):
    processor = processor_class(**CROPPING)
    model = SEGMENTER.from_pretrained(save(tiny(), tmp_path / "classifier", processor), num_labels=3)
    collator = SegmentationCollator(image_processor=processor if owner == "collator" else None)
    given = processor if owner == "trainer" else None
    trainer = make_trainer(trainer_class, tmp_path / "run", model, collator, processing_class=given)
    row = {"image": PHOTOS[0], "mask": torch.zeros(PHOTOS[0].size[::-1], dtype=torch.long)}
    assert collator.training_batch([row])["pixel_values"].shape == (1, 3, 16, 16)
    trainer.save_model()
    saved = pipeline("image-segmentation", tmp_path / "run").image_processor
    whole = processor(PHOTOS[0], do_center_crop=False, return_tensors="pt").pixel_values
    torch.testing.assert_close(saved(PHOTOS[0], return_tensors="pt").pixel_values, whole)
    torch.testing.assert_close(collator.evaluation_batch([row])["pixel_values"], whole)
    assert processor.do_center_crop
    if trainer_class is LocalityTrainer:
        other = LocalityTrainer(model, trainer.args, default_data_collator, processing_class=processor)
        assert not other.processing_class.do_center_crop
