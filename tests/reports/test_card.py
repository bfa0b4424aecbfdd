import re

import pytest
import yaml
from huggingface_hub import ModelCard

from modeling_locality.core.storage import write_record
from modeling_locality.models import MIN_TRANSFORMERS
from modeling_locality.reports.card import render_card, write_card
from modeling_locality.reports.card_edits import BEGIN, END
from modeling_locality.reports.formatting import markdown_text
from modeling_locality.tasks.registry import TASKS
from tests.support.files import class_folders, read_json, write_recipe
from tests.support.models import save, tiny


def test_a_runs_card_is_true_and_private(cli, tmp_path):
    folder = tmp_path / "run"
    flags = (
        "--model",
        save(tiny(), tmp_path / "base"),
        "--data",
        class_folders(tmp_path / "data"),
        "--use_gaussian_bias",
    )
    cli("train", write_recipe(tmp_path), *flags, "--locality_images", 4, "--output_dir", folder)
    card = ModelCard.load(folder / "README.md")
    assert card.data.pipeline_tag == "image-classification"
    assert card.data.license is card.data.base_model is None
    assert card.data.eval_results[0].metric_value == read_json(folder / "all_results.json")["eval_accuracy"]
    assert tmp_path.name not in str(card)
    assert "| `use_gaussian_bias` | True |" in card.text
    assert "](locality.png)" in card.text
    assert (folder / "locality.png").exists()
    assert yaml.safe_load(card.text.split("```yaml")[1].split("```")[0])["learning_rate"] == 0.01


def test_an_overwritten_runs_claims_do_not_survive(cli, tmp_path):
    flags = ("--data", class_folders(tmp_path / "data"), "--max_steps", 1, "--output_dir", tmp_path / "run")
    for extra, licence in ((("--license", "mit"), "mit"), (("--overwrite",), None)):
        cli("train", write_recipe(tmp_path), *flags, *extra)
        assert ModelCard.load(tmp_path / "run/README.md").data.license == licence


def test_the_users_text_and_metadata_are_kept_from_both_copies(tmp_path):
    section = TASKS["classification"].card
    write_card(save(tiny(), tmp_path), section, base_model="user/base")
    generated = (tmp_path / "README.md").read_text()
    edited = generated.replace("---\n\n", "license: mit\n---\n\nMy introduction.\n\n", 1) + "\n## Thanks\n\nTo all.\n"
    (tmp_path / "README.md").write_text(edited)
    write_card(tmp_path, section)
    card = ModelCard(render_card(tmp_path, section, repo_id="user/name", remote_card=edited + "\nAdded on the Hub.\n"))
    assert (card.data.license, card.data.base_model) == ("mit", "user/base")
    assert [card.text.count(text) for text in ("My introduction.", "To all.", "Added on the Hub.", "## Use")] == [1] * 4


@pytest.mark.parametrize("samples", [16, 100])
def test_a_card_says_when_the_evaluations_during_training_scored_a_subset(tmp_path, samples):
    save(tiny(), tmp_path)
    write_record(tmp_path / "trainer_state.json", {"log_history": [{"step": 1, "eval_samples": samples}]})
    results = {"eval_accuracy": 0.5, "eval_samples": 100, "train_samples": 14}
    card = render_card(tmp_path, TASKS["classification"].card, results=results)
    assert "Measured on 100 images" in card
    assert "trained on 14 images" in card
    assert (f"during training scored only {samples} of them" in card) == (samples < 100)


def test_names_stay_text_in_markdown():
    assert markdown_text("<b>|[x]*a_b _\n") == "&#60;b&#62;&#124;&#91;x&#93;&#42;a_b &#95;&#10;"


@pytest.mark.parametrize("marker", [BEGIN, END])
def test_a_card_that_lost_a_marker_is_not_doubled(tmp_path, marker):
    section, path = TASKS["classification"].card, tmp_path / "README.md"
    write_card(save(tiny(), tmp_path), section)
    path.write_text(path.read_text().replace(marker, "") + "\nMy note.\n")
    for _ in range(2):
        write_card(tmp_path, section)
        assert [path.read_text().count(text) for text in ("My note.", "## Use", "| Option |")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "recipe", "papers"),
    [
        ({}, None, set()),
        ({}, {"cutmix_alpha": 0}, set()),
        ({"pooling": "prr"}, {}, {"2603.04892", "2605.16390"}),
        ({"num_register_tokens": 2}, None, {"2309.16588"}),
        ({"num_register_tokens": 1, "register_neurons": [[0, 1]]}, None, {"2506.08010"}),
    ],
)
def test_a_card_lists_the_classes_and_cites_only_what_is_used(tmp_path, fields, recipe, papers):
    save(tiny(id2label={0: "cat", 1: "<dog>", 2: "eel"}, **fields), tmp_path)
    if recipe is not None:
        write_record(tmp_path / "run.json", {"recipe": recipe})
    card = render_card(tmp_path, TASKS["classification"].card)
    assert set(re.findall(r"arxiv.org/abs/([\d.]+)", card)) == papers
    assert "| 0 | cat |\n| 1 | &#60;dog&#62; |\n| 2 | eel |" in card
    assert f"{MIN_TRANSFORMERS} or newer" in card
