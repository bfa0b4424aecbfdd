import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Trainer, TrainingArguments

from modeling_locality import LocalityTrainer, LocalityViTForSemanticSegmentation, SegmentationCollator, UserError
from tests.support.files import noise
from tests.support.models import tiny_config

STILL = {"rescale_range": (1, 1), "flip_prob": 0, "auto_augment": None}


def row(split):
    mask = np.zeros((16, 16), np.uint8)
    mask[:, split:] = 1
    photo = Image.fromarray(mask * 200).convert("RGB")
    mask[0] = 255
    return {"image": photo, "mask": Image.fromarray(mask)}


@pytest.mark.parametrize("trainer_class", [Trainer, LocalityTrainer])
def test_it_trains_on_a_dataset_of_pil_images_under_either_trainer(tmp_path, trainer_class):
    table = datasets.Dataset.from_list([row(split) for split in (4, 8, 12, 8)])
    collator = SegmentationCollator(2, crop_size=16)
    prepared = [{key: value[0] for key, value in collator.evaluation_batch([each]).items()} for each in table]
    options = {"max_steps": 25, "learning_rate": 0.01, "remove_unused_columns": False, "save_strategy": "no"}
    model = LocalityViTForSemanticSegmentation(tiny_config(num_labels=2))
    trainer = trainer_class(model, TrainingArguments(tmp_path, use_cpu=True, **options), collator, table, prepared)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.2
    output = trainer.predict(prepared)
    assert (output.predictions.argmax(1) == output.label_ids)[:, 1:].mean() > 0.95
    if trainer_class is LocalityTrainer:
        scores = trainer.evaluate(table)
        assert scores["eval_mean_iou"] > 0.9 and scores["eval_num_pixels"] == 4 * 15 * 16
        assert np.array_equal(trainer.predict(table).predictions, output.predictions)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 150, -100]),
        ({"reduce_labels": True}, [-100, 0, 149, -100]),
        ({"num_labels": 300}, [0, 1, 150, 255]),
        ({"ignore_index": 0}, [-100, 1, 150, 255]),
    ],
)
def test_mask_values_become_labels_once(options, expected):
    palette = Image.fromarray(np.array([[0, 1, 150, 255]], np.uint8))
    palette.putpalette(list(range(256)) * 3)
    for mask in (palette, np.array(palette), torch.from_numpy(np.array(palette))):
        batch = SegmentationCollator(**options, **STILL)([{"image": noise(size=(1, 4)), "annotation": mask}])
        assert batch["labels"].tolist() == [[expected]] and batch["labels"].dtype == torch.long


def test_evaluation_pads_photos_of_different_sizes_with_ignored_pixels():
    rows = [{"image": noise(size=size), "mask": np.ones(size, np.uint8)} for size in ((4, 8), (6, 4))]
    labels = SegmentationCollator().evaluation_batch(rows)["labels"]
    assert labels.shape == (2, 6, 8) and (labels == 1).sum((1, 2)).tolist() == [32, 24]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": np.full((16, 16), 7, np.uint8)}, "holds 7"),
        ({"mask": Image.new("RGB", (16, 16), "red")}, "holds #ff0000"),
        ({"mask": np.zeros((8, 16), np.uint8)}, r"its mask's is \(8, 16\)"),
        ({"mask": np.zeros((16, 16))}, "whole numbers"),
        ({}, "needs a `mask`"),
    ],
)
def test_bad_rows_name_their_cause(fields, message):
    with pytest.raises(UserError, match=message):
        SegmentationCollator(3)([{"image": noise(), **fields}])
