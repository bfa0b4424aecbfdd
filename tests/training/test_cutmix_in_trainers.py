"""Training batches are mixed and evaluation batches are not, in either Trainer and with either kind of row."""

import sys
from functools import partial

import datasets
import pytest
import torch
from torch.nn import functional as F
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

from modeling_locality import CutMixCollator, LocalityTrainer, SegmentationCollator
from tests.support.files import noise
from tests.support.models import SEGMENTER, tiny, tiny_processor
from tests.support.processes import run

IMAGES = [noise(index) for index in range(6)]
LABELS = torch.arange(6) % 3
PIXELS = tiny_processor()(IMAGES, return_tensors="pt").pixel_values


def table(kind):
    def preprocess(rows):
        return {**rows, "pixel_values": tiny_processor()(rows["image"], return_tensors="pt").pixel_values}

    rows = datasets.Dataset.from_dict({"image": IMAGES, "label": LABELS.tolist()})
    return rows.with_transform(preprocess) if kind == "pixel_values" else rows


def arguments(folder, **options):
    defaults = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "max_steps": 2}
    return TrainingArguments(folder, **defaults | options)


def accuracy(prediction):
    return {"hits": (prediction.predictions.argmax(1) == prediction.label_ids).sum()}


class Subclass(ViTForImageClassification):
    pass


class WithOwnForward(ViTForImageClassification):
    def forward(self, pixel_values, labels=None, **kwargs):
        return super().forward(pixel_values, labels=labels)


def stock_vit(model_class=ViTForImageClassification):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return model_class(ViTConfig(image_size=16, patch_size=4, num_labels=3, **sizes))


@pytest.mark.parametrize(
    "make_model", [tiny, stock_vit, partial(stock_vit, Subclass), partial(stock_vit, WithOwnForward)]
)
@pytest.mark.parametrize("kind", ["image", "pixel_values"])
@pytest.mark.parametrize("trainer_class", [Trainer, LocalityTrainer])
def test_only_training_is_mixed(tmp_path, caplog, trainer_class, kind, make_model):
    model = make_model()
    collator = CutMixCollator(3, image_processor=tiny_processor(), cutmix_alpha=50, label_smoothing_factor=0.3)
    args = arguments(tmp_path, learning_rate=0, logging_steps=1)
    trainer = trainer_class(model, args, collator, table(kind), table(kind), compute_metrics=accuracy)
    if trainer_class is Trainer:
        collator.attach(trainer)

    batch = next(iter(trainer.get_train_dataloader()))
    assert batch["labels"].min() == pytest.approx(0.1)  # smoothed
    assert batch["labels"].max() < 0.81
    assert (batch["labels"] > 0.11).sum(1).max() == 2  # mixed
    expected = F.cross_entropy(model(batch["pixel_values"]).logits, batch["labels"])
    torch.testing.assert_close(trainer.compute_loss(model, dict(batch)), expected)

    trainer.train()
    assert model.config.problem_type != "multi_label_classification"
    logits = model.eval()(PIXELS).logits.detach()
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(F.cross_entropy(logits, LABELS).item())
    assert metrics["eval_hits"] == (logits.argmax(1) == LABELS).sum()
    torch.testing.assert_close(torch.from_numpy(trainer.predict(table(kind)).predictions), logits)
    assert "mixed and smoothed nothing" not in caplog.text


def test_the_labels_of_ready_pixel_values_follow_the_pasted_area():
    rows = [{"pixel_values": torch.full((3, 16, 16), float(label)), "label": label} for label in range(4)]
    batch = CutMixCollator(4, cutmix_alpha=50).training_batch(rows)
    areas = torch.stack([(batch["pixel_values"] == label).float().mean((1, 2, 3)) for label in range(4)], dim=1)
    torch.testing.assert_close(batch["labels"], areas)
    assert areas.max() < 1
    assert rows[1]["pixel_values"].unique().tolist() == [1]


def test_soft_labels_are_mixed_like_the_pixels():
    rows = [{"pixel_values": torch.full((3, 8, 8), share), "labels": [share, 1 - share]} for share in (0.0, 0.2, 0.9)]
    batch = CutMixCollator(2, cutmix_alpha=50).training_batch(rows)
    torch.testing.assert_close(batch["labels"][:, 0], batch["pixel_values"].mean((1, 2, 3)))


@pytest.mark.parametrize(
    ("kind", "options", "workers", "warnings"),
    [("pixel_values", {}, 0, 1), ("pixel_values", {"cutmix_alpha": 0}, 0, 0), ("image", {}, 0, 0), ("image", {}, 1, 0)],
)
def test_a_collator_that_mixes_nothing_warns_once(tmp_path, caplog, kind, options, workers, warnings):
    collator = CutMixCollator(3, image_processor=tiny_processor(), **options)
    args = arguments(tmp_path, remove_unused_columns=False, dataloader_num_workers=workers)
    Trainer(tiny(), args, collator, table(kind)).train()
    assert collator(list(table("pixel_values")))["labels"].tolist() == LABELS.tolist()
    assert caplog.text.count("collator.attach(trainer)") == warnings


@pytest.mark.parametrize("model_class", [Subclass, WithOwnForward])
def test_accumulation_does_not_scale_a_subclasss_loss(tmp_path, model_class):
    model = stock_vit(model_class)
    args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=1)
    trainer = Trainer(model, args, train_dataset=table("pixel_values"))
    CutMixCollator(cutmix_alpha=0).attach(trainer)
    expected = F.cross_entropy(model(PIXELS).logits, LABELS).item()
    assert trainer.train().training_loss == pytest.approx(expected)


@pytest.mark.parametrize("task", ["classes", "masks", "stock model"])
def test_a_plain_collator_never_evaluates_on_augmented_batches(tmp_path, task):
    rows = [{"image": image, "label": 0, "mask": torch.zeros(16, 16, dtype=torch.long)} for image in IMAGES]
    model = {"classes": tiny, "masks": partial(tiny, SEGMENTER), "stock model": stock_vit}[task]()
    collator = (SegmentationCollator if task == "masks" else CutMixCollator)(3, image_processor=tiny_processor())
    rows = [row | {"image": row["image"].resize((16, 16))} for row in rows]
    trainer = Trainer(model, arguments(tmp_path, remove_unused_columns=False), collator, rows, rows)
    for call in (trainer.evaluate, partial(trainer.predict, rows), *[trainer.train] * (task == "stock model")):
        with pytest.raises(ValueError, match=r"collator\.attach\(trainer\)"):
            call()
    collator.attach(trainer)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]


def test_a_loop_of_ones_own_gets_only_what_any_model_takes():
    collator, rows = CutMixCollator(3, image_processor=tiny_processor()), list(table("image"))
    assert collator.training_batch(rows).keys() == collator.evaluation_batch(rows).keys() == {"pixel_values", "labels"}
    assert collator(rows)["is_augmented"].tolist() == [True] * 6


def test_attaching_keeps_a_segmenters_evaluation_plain(tmp_path):
    model = tiny(SEGMENTER)
    masks = torch.randint(3, (6, 16, 16))
    rows = [{"image": image, "mask": mask} for image, mask in zip(IMAGES, masks, strict=True)]
    trainer = Trainer(model, arguments(tmp_path), eval_dataset=rows)
    SegmentationCollator(3, image_processor=tiny_processor()).attach(trainer)
    expected = F.cross_entropy(model(PIXELS).logits, masks)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item())


@pytest.mark.slow
def test_importing_the_collators_imports_neither_a_trainer_nor_the_reports():
    code = "import sys; from modeling_locality import CutMixCollator, SegmentationCollator; print(*sys.modules)"
    unwanted = ("modeling_locality.training", "modeling_locality.reports", "transformers.trainer", "matplotlib")
    modules = run(sys.executable, "-c", code).split()
    assert "modeling_locality.transforms.cutmix_collator" in modules
    assert [name for name in modules if name in unwanted] == []
