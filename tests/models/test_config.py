import pytest
from huggingface_hub.errors import StrictDataclassError

from modeling_locality import LocalitySwinConfig, LocalityViTConfig, LocalityViTModel
from tests.support.models import save, tiny, tiny_config


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("pooling", "max"),
        ("num_register_tokens", -1),
        ("num_attention_heads", 3),
        ("num_attention_heads", 0),
        ("drop_path_rate", 1.0),
        ("image_size", 2),
        ("image_size", [16, 16, 16]),
        ("gaussian_bias_gate", True),
        ("use_gaussian_bias", "yes"),
        ("position_embedding_type", "sine"),
        ("register_neurons", [[0, 1]]),
        ("segmentation_head", "deep"),
        ("hidden_act", "soft"),
    ],
)
def test_an_invalid_field_is_named(field, value):
    with pytest.raises((ValueError, StrictDataclassError), match=field):
        tiny_config(**{field: value})


@pytest.mark.parametrize(
    "fields",
    [
        {"position_embedding_type": "rope", "hidden_size": 12},
        {"position_embedding_type": "rope", "register_position_embeddings": True},
        {"num_jumbo_tokens": 2, "pooling": "mean"},
    ],
)
def test_combinations_that_make_no_sense_are_refused(fields):
    with pytest.raises(StrictDataclassError, match="needs"):
        tiny_config(**fields)


@pytest.mark.parametrize("fields", [{"pooling": "cls"}, {"depths": [2]}, {"num_heads": [5, 6, 12, 24]}])
def test_an_invalid_swin_field_is_named(fields):
    with pytest.raises(StrictDataclassError, match=next(iter(fields))):
        LocalitySwinConfig(**fields)


def test_overrides_at_loading_are_checked_too(tmp_path):
    with pytest.raises(StrictDataclassError, match="pooling"):
        LocalityViTModel.from_pretrained(save(tiny(), tmp_path), pooling="max")


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(StrictDataclassError, match="Upgrade"):
        tiny_config(format_version=99)


def test_defaults_are_a_plain_vit_and_the_version_is_saved(tmp_path):
    config = LocalityViTConfig()
    assert (config.use_gaussian_bias, config.pooling, config.num_register_tokens) == (False, "cls", 0)
    config.save_pretrained(tmp_path)
    assert '"format_version": 1' in (tmp_path / "config.json").read_text()
