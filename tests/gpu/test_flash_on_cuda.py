"""The Triton kernels on a GPU. `tests/backbones/test_gaussian_flash.py` runs the same checks in the interpreter."""

import pytest
import torch

from tests.support import flash_checks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("dtype", flash_checks.TOLERANCES, ids=str)
@pytest.mark.parametrize("case", flash_checks.random_cases(6), ids=str)
def test_outputs_and_gradients_match_the_dense_formula_and_repeat_exactly(case, dtype):
    assert flash_checks.check_case(case, dtype, "cuda", 2) == flash_checks.check_case(case, dtype, "cuda", 2)


def test_a_model_matches_eager_attention():
    flash_checks.check_in_a_model("cuda", "inductor")


def test_offsets_past_32_bits():
    flash_checks.check_offsets_past_32_bits("cuda")
