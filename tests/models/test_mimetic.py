import torch

import modeling_locality as ml
from modeling_locality.models.mimetic import sine_cosine_table
from tests.support.models import tiny_config

SIZES = {"hidden_size": 96, "num_attention_heads": 3, "image_size": 32, "num_hidden_layers": 1}


def test_the_table_holds_sines_and_cosines_of_the_row_and_the_column():
    angles = torch.tensor([1, 0.01, 2, 0.02])  # row 1, column 2, at frequencies 1 and 1 / 100
    torch.testing.assert_close(sine_cosine_table((2, 3), 8)[5], torch.cat([angles.sin(), angles.cos()]))


@torch.no_grad()
def test_values_and_outputs_multiply_to_noise_less_the_identity():
    attention = ml.LocalityViTModel(tiny_config(**SIZES, mimetic_init=True)).layers[0].attention
    noise = attention.o_proj.weight @ attention.v_proj.weight + 0.4 * torch.eye(96)
    assert abs(noise.diagonal().mean()) < 0.02
    assert abs(noise.std() * 96**0.5 - 0.4) < 0.02


def test_a_classifier_starts_more_local_and_loading_keeps_its_weights(tmp_path):
    pixels = torch.randn(2, 3, 32, 32)
    plain, mimetic = (
        ml.LocalityViTForImageClassification(tiny_config(**SIZES, mimetic_init=on)) for on in (False, True)
    )
    assert ml.analyze(mimetic, pixels).summary["min_mad"] < 0.6 * ml.analyze(plain, pixels).summary["min_mad"]
    mimetic.save_pretrained(tmp_path)
    for loaded in (type(mimetic).from_pretrained(tmp_path), ml.convert(tmp_path)):
        torch.testing.assert_close(loaded.state_dict(), mimetic.state_dict(), atol=0, rtol=0)
