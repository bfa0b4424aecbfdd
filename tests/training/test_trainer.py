import copy

import datasets
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from modeling_locality import (
    CutMixCollator,
    LocalityCallback,
    LocalityTrainer,
    LocalityViTForSemanticSegmentation,
    SegmentationCollator,
    analyze,
)
from modeling_locality.core.errors import UserError
from modeling_locality.training.optimizers import MuonWithAdamW, OptimizerOptions, parameter_groups
from tests.support.files import noise, read_json
from tests.support.formulas import naive_metrics
from tests.support.models import LOCAT, tiny, tiny_processor

ROWS = [{"image": noise(index), "label": index % 3} for index in range(10)]


def arguments(folder, **options):
    defaults = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "per_device_train_batch_size": 4}
    return TrainingArguments(folder, **defaults | options)


def collator(**options):
    return CutMixCollator(3, image_processor=tiny_processor(), auto_augment="rand", **options)


@pytest.mark.parametrize("trainer_class", [Trainer, LocalityTrainer])
@pytest.mark.parametrize("kind", ["hard", "soft", "masks"])
def test_accumulation_changes_neither_the_loss_nor_the_gradient(tmp_path, trainer_class, kind):
    model = tiny(LocalityViTForSemanticSegmentation) if kind == "masks" else tiny(**LOCAT)
    masks = torch.randint(3, (8, 16, 16))
    for index, mask in enumerate(masks):
        mask[: 2 * index + 2] = -100
    labels = {"hard": torch.randint(3, (8,)), "soft": torch.rand(8, 3).softmax(1), "masks": masks}[kind]
    rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": label} for label in labels]
    results = []
    for batch_size, steps in ((8, 1), (2, 4), (3, 3)):
        sgd = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
        args = arguments(tmp_path, per_device_train_batch_size=batch_size, gradient_accumulation_steps=steps, **sgd)
        trainer = trainer_class(copy.deepcopy(model), args, default_data_collator, rows)
        results.append((trainer.train().training_loss, trainer.model.state_dict()))
    assert results[0][0] == pytest.approx(model(**default_data_collator(rows)).loss.item(), abs=1e-5)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=1e-5, rtol=1e-5)


def test_evaluation_and_prediction_are_never_augmented(tmp_path):
    model, table = tiny(), datasets.Dataset.from_list(ROWS)
    with torch.no_grad():
        logits = model(**tiny_processor()([row["image"] for row in ROWS], return_tensors="pt")).logits
    labels = torch.tensor([row["label"] for row in ROWS])
    for seed in (1, 2):
        trainer = LocalityTrainer(model, arguments(tmp_path, seed=seed), collator(), eval_dataset=table)
        metrics = trainer.evaluate()
        assert metrics["eval_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
        assert metrics["eval_accuracy"] == (logits.argmax(1) == labels).sum().item() / 10
        torch.testing.assert_close(torch.from_numpy(trainer.predict(table).predictions), logits)


def test_the_users_own_compute_metrics_is_used(tmp_path):
    count = lambda prediction: {"rows": len(prediction.label_ids)}  # noqa: E731
    trainer = LocalityTrainer(tiny(), arguments(tmp_path), collator(), eval_dataset=ROWS, compute_metrics=count)
    assert trainer.evaluate()["eval_rows"] == 10


def test_every_epoch_sees_every_row_once_with_fresh_augmentation(tmp_path):
    rows = [row | {"label": index} for index, row in enumerate(ROWS)]
    loader = LocalityTrainer(
        tiny(), arguments(tmp_path), CutMixCollator(10, cutmix_alpha=0), rows
    ).get_train_dataloader()

    def epoch(number):
        loader.set_epoch(number)
        batches = list(loader)
        labels = torch.cat([batch["labels"].argmax(1) for batch in batches])
        assert sorted(labels.tolist()) == list(range(10))
        return torch.cat([batch["pixel_values"] for batch in batches])[labels.argsort()]

    assert torch.equal(epoch(1), epoch(1)) and not torch.equal(epoch(0), epoch(1))


class Logger(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


def test_loggers_get_locality_beside_accuracy(tmp_path):
    logger, model = Logger(), tiny(**LOCAT)
    args = arguments(tmp_path, eval_strategy="epoch", num_train_epochs=2, learning_rate=0.01)
    LocalityTrainer(model, args, collator(), ROWS, ROWS, callbacks=[logger, LocalityCallback()]).train()
    evaluations = [logs for logs in logger.logs if "eval_accuracy" in logs]
    expected = analyze(model, ROWS, image_processor=tiny_processor()).to_dict()
    assert len(evaluations) == 2 and evaluations[1]["eval_min_mad"] == pytest.approx(expected["min_mad"])
    history = read_json(tmp_path / "locality_history.json")["evaluations"]
    assert [entry["step"] for entry in history] == [3, 6] and history[0]["mad"] != history[1]["mad"]


def test_the_collator_and_the_callback_work_under_the_stock_trainer(tmp_path):
    prepared = [{"pixel_values": tiny_processor()(row["image"]).pixel_values[0], "label": row["label"]} for row in ROWS]
    args = arguments(tmp_path, remove_unused_columns=False, num_train_epochs=8, learning_rate=0.01)
    trainer = Trainer(tiny(**LOCAT), args, collator(), ROWS, prepared, callbacks=[LocalityCallback()])
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    assert after["eval_loss"] < before["eval_loss"] and 0 < after["eval_min_mad"] < 1


def test_the_trainers_own_smoothing_is_refused(tmp_path):
    with pytest.raises(UserError, match="to the collator"):
        LocalityTrainer(tiny(), arguments(tmp_path, label_smoothing_factor=0.1), collator())


def test_tokens_and_positions_are_not_decayed_but_the_gaussians_matrices_are(tmp_path):
    trainer = LocalityTrainer(tiny(**LOCAT, num_register_tokens=1), arguments(tmp_path))
    decayed = trainer.get_decay_parameter_names(trainer.model)
    assert "vit.layers.0.attention.gaussian.variance.weight" in decayed
    assert all(name.endswith(".weight") and "layernorm" not in name for name in decayed)


def test_learning_rates_by_depth():
    model = tiny(use_gaussian_bias=True, gaussian_bias_gate=True)
    options = OptimizerOptions(layer_decay=0.5, head_learning_rate=7, bias_learning_rate=3, use_muon=True)
    group_of = {id(p): group for group in parameter_groups(model, 1, 0.1, options) for p in group["params"]}
    found = {name: (group_of[id(p)]["lr"], group_of[id(p)]["muon"]) for name, p in model.named_parameters()}
    expected = {
        "classifier.weight": (7, False),
        "vit.layernorm.weight": (1, False),
        "vit.layers.1.mlp.fc1.weight": (0.5, True),
        "vit.layers.0.mlp.fc1.bias": (0.25, False),
        "vit.embeddings.projection.weight": (0.125, False),
        "vit.layers.0.attention.gaussian.variance.weight": (3, False),
        "vit.layers.0.attention.gaussian.gate": (30, False),
    }
    assert expected.items() <= found.items()


def test_layer_decay_leaves_an_added_biass_gate_at_the_full_rate():
    model = tiny(use_gaussian_bias=True, gaussian_bias_gate=True, gaussian_bias_gate_scale=1000)
    groups = parameter_groups(model, 1, 0.1, OptimizerOptions(layer_decay=0.5))
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    bias = model.vit.layers[0].attention.gaussian
    assert (rates[bias.gate], rates[bias.strength.bias]) == (1, 0.25)


def test_muon_steps_as_torchs_does_where_bfloat16_is_emulated(monkeypatch):
    monkeypatch.setattr("modeling_locality.training.optimizers.has_fast_bf16", lambda device: False)
    ours, theirs = (torch.zeros(24, 16, requires_grad=True) for _ in range(2))
    ours.grad = torch.randn(24, 16)
    theirs.grad = ours.grad.clone()
    MuonWithAdamW([{"params": [ours], "lr": 1.0, "muon": True}]).step()
    torch.optim.Muon([theirs], lr=1.0, adjust_lr_fn="match_rms_adamw").step()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def logged_curves(folder):
    [path] = folder.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(path)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("trainer_class", [Trainer, LocalityTrainer])
@pytest.mark.parametrize("is_added_later", [False, True])
def test_tensorboard_gets_each_blocks_curves(tmp_path, trainer_class, is_added_later):
    model = tiny(**LOCAT, gaussian_bias_gate=True, gaussian_bias_blocks=[2])
    args = arguments(tmp_path, eval_strategy="epoch", num_train_epochs=2, learning_rate=0.01, report_to="tensorboard")
    trainer = trainer_class(model, args, None, ROWS, ROWS, callbacks=None if is_added_later else [LocalityCallback()])
    if is_added_later:
        trainer.add_callback(LocalityCallback())
    collator().attach(trainer)
    trainer.train()
    curves = logged_curves(tmp_path)

    strengths = []
    model.vit.layers[1].attention.gaussian.register_forward_hook(lambda *call: strengths.append(call[2].strength))
    pixel_values = tiny_processor()([row["image"] for row in ROWS], return_tensors="pt").pixel_values
    with torch.no_grad():
        outputs = model.eval()(pixel_values, output_attentions=True, output_hidden_states=True)
    expected = naive_metrics(outputs.attentions, outputs.hidden_states[1:], (4, 4), 1, 4, True)
    for block in (1, 2):
        for name in ("mad", "entropy"):
            assert curves[f"eval/block_{block}/{name}"][6] == pytest.approx(
                np.mean(expected[name][block - 1]), abs=1e-5
            )
        assert curves[f"eval/block_{block}/outlier_fraction"] == {3: 0, 6: 0}
    assert curves["eval/block_2/bias_strength"][6] == pytest.approx(strengths[0][..., 1:].abs().mean().item(), abs=1e-5)
    assert "eval/block_1/bias_strength" not in curves
    assert curves["eval/min_mad"].keys() == {3, 6}


@pytest.mark.parametrize("trainer_class", [Trainer, LocalityTrainer])
def test_the_history_keeps_each_evaluation_set_by_name(tmp_path, trainer_class):
    sets = {"near": ROWS[:4], "far": ROWS[4:]}
    args = arguments(tmp_path, eval_strategy="epoch", num_train_epochs=2)
    trainer = trainer_class(tiny(), args, None, ROWS, sets, callbacks=[LocalityCallback()])
    collator().attach(trainer)
    trainer.train()
    history = read_json(tmp_path / "locality_history.json")["evaluations"]
    assert [(each["step"], each["eval_set"]) for each in history] == [(3, "near"), (3, "far"), (6, "near"), (6, "far")]
    for entry in history[2:]:
        assert entry["min_mad"] == pytest.approx(analyze(trainer.model, sets[entry["eval_set"]]).to_dict()["min_mad"])


@pytest.mark.parametrize(
    ("problem_type", "labels", "accuracy"),
    [
        ("multi_label_classification", [1.0, 1.0, 0.0], 1),
        ("multi_label_classification", [0.0, 1.0, 0.0], 0),
        ("multi_label_classification", [1.0, 1.0, 1.0], 0),
        (None, [0.5, 0.5, 0.0], 1),
        (None, [0.7, 0.3, 0.0], 0),
        (None, [1], 1),
    ],
)
def test_the_accuracy_of_label_vectors(tmp_path, problem_type, labels, accuracy):
    model = tiny(problem_type=problem_type)
    model.classifier.load_state_dict({"weight": torch.zeros(3, 16), "bias": torch.tensor([4.0, 6.0, -6.0])})
    rows = [{"image": noise(), "labels": labels}] * 2
    assert LocalityTrainer(model, arguments(tmp_path), collator()).evaluate(rows)["eval_accuracy"] == accuracy


@pytest.mark.parametrize("is_attached", [False, True])
def test_accumulation_is_exact_for_masks_that_use_the_models_ignore_index(tmp_path, is_attached):
    ignored = 2 if is_attached else 255  # our collator has itself turned 255 into -100
    model = tiny(LocalityViTForSemanticSegmentation, semantic_loss_ignore_index=ignored)
    pixels, masks = torch.randn(4, 3, 16, 16), torch.randint(2, (4, 16, 16))
    masks[0], masks[1, 1:], masks[2, :5] = ignored, ignored, ignored
    rows = [{"pixel_values": image, "labels": mask} for image, mask in zip(pixels, masks, strict=True)]
    expected = torch.nn.functional.cross_entropy(model(pixels).logits, masks, ignore_index=ignored).item()
    args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1)
    trainer = (Trainer if is_attached else LocalityTrainer)(model, args, default_data_collator, rows)
    if is_attached:
        SegmentationCollator(3).attach(trainer)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-5)
