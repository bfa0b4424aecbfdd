"""The public functions give what the commands give."""

import csv

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import modeling_locality as ml
from tests.support.files import class_folders, mask_folders, noise, read_json, write_image, write_recipe
from tests.support.models import assert_same_weights, save, tiny, tiny_processor


@pytest.fixture
def segmenter(tmp_path):
    model = tiny(ml.LocalityViTForSemanticSegmentation, id2label={0: "<b>a", 1: "b", 2: "c"})
    return save(model, tmp_path / "segmenter", ml.LocalityImageProcessor(do_resize=False))


@pytest.fixture
def classifier(tmp_path):
    return save(tiny(id2label={0: "blue", 1: "green", 2: "red"}), tmp_path / "classifier")


def test_train_evaluate_and_predict_equal_the_commands(cli, tmp_path):
    recipe, data = write_recipe(tmp_path), mask_folders(tmp_path / "data")
    run = ml.train(recipe, task="segmentation", data=data, output_dir=tmp_path / "python", locality_images=2)
    cli("train", recipe, "--task", "segmentation", "--data", data, "--output_dir", tmp_path / "command")
    assert_same_weights(run.folder, tmp_path / "command")
    assert run.results == read_json(run.folder / "all_results.json")
    assert "IoU by class" in run.report.read_text()
    assert f"eval_mean_iou={run.results['eval_mean_iou']:.4f}" in repr(run)
    assert "<table>" in run._repr_html_()

    cli("evaluate", run.folder, "--data", data, "--eval_split", "train", "--output_dir", tmp_path)
    assert ml.evaluate(run.folder, data, eval_split="train") == read_json(tmp_path / "results.json")

    cli("predict", run.folder, data / "images/val", "--output_dir", tmp_path / "out")
    [prediction] = ml.predict(run.folder, [data / "images/val/1.jpg"])
    assert np.array_equal(prediction.mask, np.array(Image.open(tmp_path / "out/masks/1.png")))
    assert prediction.overlay().size == (23, 19)
    assert prediction._repr_png_().startswith(b"\x89PNG")


def test_a_model_and_a_dataset_in_memory_train_and_are_recognised_again(tmp_path):
    model, recipe = tiny(), write_recipe(tmp_path)
    before = model.classifier.weight.clone()

    def run():
        table = datasets.Dataset.from_dict({"image": [noise(i) for i in range(10)], "label": [0, 1] * 5})
        return ml.train(recipe, model=model, data=table, output_dir=tmp_path / "run", max_steps=1), table

    first, table = run()
    assert first.results["train_samples"] == 8
    assert torch.equal(model.classifier.weight, before)
    assert run()[0].results == first.results
    assert ml.evaluate(first.folder, table)["accuracy"] == first.results["eval_accuracy"]


def test_every_form_of_image_gives_the_same_prediction(segmenter, classifier, tmp_path):
    photo = noise(size=(20, 32))
    path = write_image(tmp_path / "photos/a.png", photo)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = write_image(tmp_path / "turned.png", photo.transpose(Image.Transpose.ROTATE_90), exif=exif)
    array = np.array(photo)
    forms = [photo, path, str(path), path.parent, array, array[None], [array], turned, Image.open(turned)]
    forms += [datasets.Dataset.from_dict({"img": [photo]}), torch.from_numpy(array).permute(2, 0, 1)]
    for folder, processor in ((segmenter, ml.LocalityImageProcessor(do_resize=False)), (classifier, tiny_processor())):
        inputs = processor(photo, return_tensors="pt")
        auto_class = (
            ml.LocalityViTForSemanticSegmentation if folder == segmenter else ml.LocalityViTForImageClassification
        )
        model = auto_class.from_pretrained(folder)
        logits = model(**inputs).logits[0].detach()
        for form in [*forms, iter([photo]), inputs, inputs.pixel_values, inputs.pixel_values.numpy()]:
            [prediction] = ml.predict(model, form, top_k=5)
            if folder == segmenter:
                assert np.array_equal(prediction.mask, logits.argmax(0))
                assert np.array_equal(prediction.photo, array)
            else:
                assert prediction.scores == pytest.approx(logits.softmax(0).sort(descending=True).values.tolist())
                assert prediction.labels[0] == model.config.id2label[int(logits.argmax())]


def test_analyze_takes_the_same_forms(classifier, tmp_path):
    paths = [write_image(tmp_path / f"{index}.png", noise(index, (32, 32))) for index in range(2)]
    assert ml.analyze(classifier, np.array(noise(size=(32, 32)))).summary["num_images"] == 1
    assert ml.analyze(classifier, paths).summary == ml.analyze(classifier, [*map(Image.open, paths)]).summary


def test_predictions_keep_their_order_and_leave_autograd_alone(classifier, tmp_path):
    paths = [write_image(tmp_path / "in" / name, noise(index)) for index, name in enumerate(["z.png", "a.png"])]
    predictions = ml.predict(classifier, paths, batch_size=1)
    assert next(predictions).name == "in/z.png"
    assert torch.is_grad_enabled()
    rows = csv.DictReader(predictions.save(tmp_path / "out").read_text().splitlines())
    assert [row["file"] for row in rows] == ["in/a.png"]


def test_a_rows_name_cannot_lead_out_of_the_folder(segmenter, tmp_path):
    ml.predict(segmenter, [{"image": noise(), "name": "../../x.png"}]).save(tmp_path / "out")
    assert (tmp_path / "out/masks/x.png").exists()


def test_several_models_get_their_differences_from_the_first(cli, classifier, tmp_path):
    data = class_folders(tmp_path / "data")
    run = ml.train(write_recipe(tmp_path), data=data, output_dir=tmp_path / "run", num_train_epochs=5)
    first, second = ml.evaluate([classifier, run.folder], data)["models"]
    assert second["accuracy"] == 1
    assert second["difference"]["accuracy"] == 1 - first["accuracy"] > 0
    assert f"+{100 * (1 - first['accuracy']):.1f} (" in cli("evaluate", classifier, run.folder, "--data", data)


def test_names_stay_text_in_a_notebook(segmenter, tmp_path):
    shown = ml.evaluate(segmenter, mask_folders(tmp_path / "data"))._repr_html_()
    assert "&lt;b&gt;a" in shown
    assert "<b>" not in shown


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: ml.train("quickstart", lerning_rate=1), "Did you mean 'learning_rate'"),
        (lambda model: ml.train("quickstart", data=object()), "`data` must be text"),
        (lambda model: ml.train(None), "`recipe` must be text"),
        (lambda model: ml.evaluate(model, "demo:digits", eval_splt="test"), "Did you mean 'eval_split'"),
        (lambda model: ml.evaluate(model, "demo:digits", protocol="nn"), "must be one of"),
        (lambda model: ml.evaluate([], "demo:digits"), "empty"),
        (lambda model: ml.predict(3, noise()), "A model must be"),
        (lambda model: ml.predict(model, 3), "Images must be"),
        (lambda model: ml.predict(model, "no/such/photo.jpg"), "There is no file"),
        (lambda model: ml.predict(model, noise(), top_k=0), "`top_k` must be greater than 0"),
        (lambda model: ml.predict(model, noise(), output_dir="x"), r"\.save\(output_dir\)"),
        (lambda model: ml.predict(model, np.zeros((3, 16, 16), np.uint8)), "height, width, channels"),
        (lambda model: list(ml.predict(model, np.zeros((16, 16, 3)))), "of float64"),
        (lambda model: list(ml.predict(model, torch.zeros(16, 16, 3))), "The model needs"),
        (lambda model: ml.convert(model, out_indices=[9]), "Invalid model options"),
    ],
)
def test_a_mistake_raises_the_one_public_class(classifier, call, message):
    with pytest.raises(ml.UserError, match=message):
        call(classifier)


@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("metrics.locality_accumulator.token_statistics", lambda model: ml.analyze(model, [noise()])),
        ("backbones.spec.named_tensors", lambda model: ml.convert(model)),
    ],
)
def test_our_own_bugs_are_not_blamed_on_the_user(classifier, monkeypatch, target, call):
    def bug(*_):
        raise ValueError("our bug")

    monkeypatch.setattr(f"modeling_locality.{target}", bug)
    with pytest.raises(ValueError, match="our bug") as caught:
        call(classifier)
    assert not isinstance(caught.value, ml.UserError)


def test_check_and_study_are_functions_too(tmp_path, blank_plots):
    data = class_folders(tmp_path / "data", train=6, test=3)
    checked = ml.check(data)
    assert checked["splits"] == {"train": 6, "test": 3}
    assert checked["problems"] == []
    assert checked.samples.width > 0
    write_recipe(tmp_path)
    (tmp_path / "study.yaml").write_text("recipe: tiny.yaml\ngrid: {pooling: [mean]}")
    result = ml.study(tmp_path / "study.yaml", output_dir=tmp_path / "out", data=data, max_steps=1, seeds=[3])
    assert result.tables[0][1][:2] == ["pooling=mean", "1"]
    assert result.report.exists()
    assert not result.num_unfinished


def test_unchecked_photos_still_choose_a_working_size(tmp_path, blank_plots, caplog):
    caplog.set_level("INFO", "modeling_locality")
    keys = {"model": tiny(patch_size=16, image_size=32), "data": mask_folders(tmp_path / "data"), "locality_images": 0}
    ml.train(
        "segmentation/probe", input_size="auto", check_data=False, max_steps=1, output_dir=tmp_path / "run", **keys
    )
    assert "A typical photo is" in caplog.text
