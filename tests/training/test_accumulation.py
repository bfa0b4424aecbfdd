"""A step's gradient is that of the mean over its labelled pixels, however the batch is divided."""

import re

import pytest

from tests.support.accumulation import largest_gradient_error
from tests.support.processes import launch_two


@pytest.mark.parametrize(("batch", "steps"), [(4, 1), (2, 2), (1, 4)])
def test_accumulated_gradients_are_the_whole_batchs(tmp_path, batch, steps):
    assert largest_gradient_error(tmp_path, batch, steps) < 1e-5


@pytest.mark.slow
def test_also_across_two_processes(tmp_path):
    printed = launch_two("-m", "tests.support.accumulation", tmp_path)
    errors = [float(error) for error in re.findall(r"error=([^;]+);", printed)]
    assert len(errors) == 4 and max(errors) < 1e-5
