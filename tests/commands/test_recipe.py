import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from modeling_locality.commands.recipes.arguments import training_arguments
from modeling_locality.commands.recipes.keys import recipe_keys
from modeling_locality.commands.recipes.recipe import Recipe
from modeling_locality.core.errors import UserError
from modeling_locality.tasks.registry import TASKS


def load(tmp_path, content, **overrides):
    (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Recipe.load(str(tmp_path / "r.yaml"), overrides)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model_type", ["locality_vit", "locality_swin"])
def test_each_key_has_one_owner(task, model_type):
    keys = recipe_keys(task, model_type)  # it asserts that no name comes twice
    assert {"data", "learning_rate", "use_gaussian_bias", "flip_prob"} <= keys.keys()
    assert not {"hub_token", "remove_unused_columns"} & keys.keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_follow_their_keys_types_however_the_file_was_saved(tmp_path, encoding):
    lines = [
        "learning_rate: 1e-3",
        "save_strategy: no",
        "use-gaussian-bias: Yes",
        "max_steps: 2e3",
        "run_name: 007",
        "data: C:\\data\\été",
        "image_size: [32, 64]",
        "class_names: [no, 007, NA]",
        "auto_augment: none",
        "lr_scheduler_kwargs: {min_lr: 1e-5}",
        "warmup_steps: 0.05",
    ]
    values = load(tmp_path, "\r\n".join(lines).encode(encoding)).values
    assert list(values.values())[1:] == [
        1e-3,
        "no",
        True,
        2000,
        "007",
        "C:\\data\\été",
        [32, 64],
        ["no", "007", "NA"],
        None,
        {"min_lr": 1e-5},
        0.05,
    ]


def test_flags_beat_the_recipe_which_beats_what_it_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: cifar100/modern\nseed: 1\nweight_decay: 0.2")
    recipe = load(tmp_path, "extends: base.yaml\nseed: 2\nmax_steps: 5", max_steps="7")
    assert [recipe.value(key) for key in ("auto_augment", "weight_decay", "seed", "max_steps")] == [
        "cifar10",
        0.2,
        2,
        7,
    ]


def test_smoothing_never_reaches_the_trainer():
    recipe = Recipe.load("cifar100/modern")
    settings = recipe.parse()
    assert settings.task.collator.label_smoothing_factor == 0.1
    assert training_arguments(settings, recipe.task).label_smoothing_factor == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lerning_rate: 1", "Did you mean 'learning_rate'"),
        ("ignore_index: 3", "applies to segmentation"),
        ("task: segmentation\ncutmix_alpha: 1", "applies to classification"),
        ("task: detection", "must be one of"),
        ("hub_token: x", "hf auth login"),
        ("learning_rate: 0,001", "must be a number; got '0,001'"),
        ("learning_rate: .nan", "must be a number"),
        ("seed:", "must be a whole number"),
        ("max_steps: 1.5", "whole number"),
        ("eval_strategy: often", "one of no, steps, epoch"),
        ("seed: 1\nseed: 2", "line 2: `seed` is set twice"),
        ("a: [", "not valid YAML"),
        ("- a", "key: value"),
        ("", "key: value"),
        ("a: &a [*a]", "not valid YAML"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)), "too many"),
        ("extends: cifar100/modrn", "Did you mean 'cifar100/modern'"),
        ("recipe_version: 2", "newer release"),
        ("#" * (2**20 + 1), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_name_their_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


def test_a_circle_of_extends(tmp_path):
    (tmp_path / "other.yaml").write_text("extends: r.yaml")
    with pytest.raises(UserError, match="circle"):
        load(tmp_path, "extends: other.yaml")


@given(
    values=st.fixed_dictionaries(
        {
            "learning_rate": st.floats(0, 1),
            "seed": st.integers(0, 2**31),
            "run_name": st.text(min_size=1) | st.sampled_from(["no", "null", "1e3"]),
        },
        optional={
            "use_muon": st.booleans(),
            "class_names": st.lists(st.text(), min_size=2, max_size=3),
            "crop_size": st.none() | st.integers(1, 99),
        },
    )
)
def test_a_saved_recipe_reads_back_the_same(tmp_path, values):
    recipe = Recipe({"output_dir": "x"} | values)
    assert load(tmp_path, recipe.to_yaml()).values == recipe.values


@given(
    key=st.sampled_from(sorted(recipe_keys("classification"))),
    value=st.recursive(st.text(max_size=8) | st.floats() | st.none(), st.lists, max_leaves=4),
)
def test_any_value_is_read_or_refused_by_name(tmp_path, key, value):
    try:
        assert key in load(tmp_path, yaml.safe_dump({key: value})).values
    except UserError as error:
        assert key in str(error)


def test_only_keys_that_decide_the_result_count_as_differences():
    old = Recipe.load("quickstart")
    assert not Recipe.load(
        "quickstart", {"dataloader_num_workers": "2", "logging_steps": "1", "seed": "42"}
    ).differences(old)
    assert Recipe.load("quickstart", {"seed": "1"}).differences(old) == ["seed: 42 -> 1"]


def test_epochs_that_lose_to_a_recipes_steps_are_pointed_out(caplog):
    assert Recipe.load("segmentation/probe", {"num_train_epochs": "1", "max_steps": "-1"}).value("max_steps") == -1
    assert not caplog.text
    Recipe.load("segmentation/probe", {"num_train_epochs": "1"})
    assert "no effect beside `max_steps: 400`" in caplog.text
