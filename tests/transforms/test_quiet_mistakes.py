"""Set-ups that would train without an error, and give a useless model."""

import numpy as np
import pytest
from transformers import Trainer, TrainingArguments

import modeling_locality as ml
from tests.support.files import noise
from tests.support.models import SEGMENTER, tiny


def test_black_and_white_masks_are_refused(tmp_path):
    def attach(*values):
        rows = [{"image": noise(), "mask": np.full((4, 4), value)} for value in values]
        trainer = Trainer(tiny(SEGMENTER, num_labels=2), TrainingArguments(tmp_path, use_cpu=True), train_dataset=rows)
        ml.SegmentationCollator().attach(trainer)

    attach(0, 255, 1)
    with pytest.raises(ml.UserError, match="only 0 and 255"):
        attach(0, 255, 0)


def test_an_unattached_collator_never_trains_with_other_colours_than_are_saved(tmp_path):
    model = tiny()
    model.image_processor = ml.LocalityImageProcessor(size=16, image_mean=[0.5] * 3)
    args = TrainingArguments(tmp_path, use_cpu=True, remove_unused_columns=False)
    trainer = Trainer(model, args, ml.CutMixCollator(3, crop_size=16), [{"image": noise(), "label": 0}])
    with pytest.raises(ml.UserError, match=r"attach.*mean and std"):
        trainer.train()
