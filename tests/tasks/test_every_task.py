"""What every task in the registry must do. A new one needs an entry in `FLAGS`."""

import os
import signal

import pytest
from huggingface_hub import ModelCard
from transformers import pipeline

from modeling_locality import LocalityTrainer, UserError, convert, evaluate, predict
from modeling_locality.backbones.spec import auto_class_of
from modeling_locality.tasks.registry import TASKS, find_task
from modeling_locality.tasks.task import SupervisedTask
from tests.support.files import TINY_DINO, class_folders, mask_folders, noise, read_json, write_recipe
from tests.support.models import assert_same_weights

FLAGS = {
    "classification": (class_folders, ()),
    "segmentation": (mask_folders, ()),
    "dino": (class_folders, TINY_DINO),
}


@pytest.fixture(params=TASKS)
def name(request):
    return request.param


@pytest.fixture
def train(name, cli, tmp_path):
    make_data, flags = FLAGS[name]
    command = ("train", write_recipe(tmp_path), *flags, "--task", name, "--data", make_data(tmp_path / "data"))

    def run(folder, *more, status=0):
        return cli(*command, "--max_steps", 3, "--output_dir", tmp_path / folder, *more, status=status)

    return run


def test_a_run_is_reported_published_and_used_as_its_task(name, train, tmp_path):
    task, folder = TASKS[name], tmp_path / "run"
    printed = train("run", "--locality_images", 2)
    score = read_json(folder / "all_results.json")[f"eval_{task.main_score}"]
    assert (
        f"{score:.4f}" in printed and task.card.scores[task.main_score] in (folder / "report/report.html").read_text()
    )
    assert read_json(folder / "locality_history.json")["evaluations"][-1][task.main_score] == score
    card = ModelCard.load(folder / "README.md").data
    assert card.eval_results[0].metric_value == score and pipeline(card.pipeline_tag, model=str(folder))(noise())
    converted = convert(folder, use_gaussian_bias=True)
    assert find_task(auto_class_of(converted), converted.config) is task
    if isinstance(task, SupervisedTask):
        assert evaluate(folder, tmp_path / "data")[task.main_score] == score
        assert [prediction.name for prediction in predict(folder, [noise(), noise()])] == ["0", "1"]
    else:
        with pytest.raises(UserError, match="--protocol"):
            evaluate(folder, tmp_path / "data")


def test_a_stopped_run_ends_the_same(train, tmp_path, monkeypatch):
    train("whole")
    original = LocalityTrainer.training_step

    def step(self, *args):
        os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(LocalityTrainer, "training_step", step)
        assert "saved step 1" in train("stopped", status=143)
    train("stopped")
    assert_same_weights(tmp_path / "whole", tmp_path / "stopped")
