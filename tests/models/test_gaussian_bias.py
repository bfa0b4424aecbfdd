import pytest
import torch

from modeling_locality import LocalityViTConfig, LocalityViTModel
from modeling_locality.extensions import lean_attention
from modeling_locality.extensions.lean_attention import LeanGaussianAttention
from modeling_locality.models import GaussianBias
from tests.support.formulas import dense_bias
from tests.support.models import LOCAT, scramble, tiny

CASES = [  # built for, run on, prefix tokens, gated
    ((3, 3), (3, 3), 1, False),
    ((2, 4), (2, 4), 3, True),
    ((3, 3), (5, 2), 1, False),
    ((1, 1), (2, 2), 0, False),
    ((32, 32), (2, 3), 1, False),
    ((4, 5), (4, 5), 3, True),  # long enough for the backward pass to recompute the probabilities
    ((3, 3), (6, 3), 1, False),
]


def inputs(built_for, grid, prefix, gated, batch=2, heads=2):
    module = GaussianBias(4, heads, built_for, gated).double()
    if gated:
        module.gate.data = torch.linspace(-0.5, 1.5, heads).double()
    shape = (batch, prefix + grid[0] * grid[1], heads, 4)
    return scramble(module), [torch.randn(shape).double().transpose(1, 2).requires_grad_() for _ in range(3)]


@pytest.mark.parametrize("case", CASES)
def test_the_mask_is_the_formula(case):
    module, (query, _, _) = inputs(*case)
    torch.testing.assert_close(module(query, case[1]).mask(torch.float64), dense_bias(query, module, *case[:2]))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("batch", "heads", "chunk"), [(3, 2, 200), (5, 2, 1100), (1, 3, 200), (2, 2, 1), (2, 2, 2**19)]
)
@pytest.mark.parametrize("queries", [4, 512])
def test_the_fast_path_has_the_formulas_output_and_gradients(case, batch, heads, chunk, queries, monkeypatch):
    monkeypatch.setattr(lean_attention, "QUERIES_PER_CHUNK", queries)
    monkeypatch.setattr(lean_attention, "SCORES_PER_CHUNK", chunk)
    module, (query, key, value) = inputs(*case, batch, heads)
    fast = LeanGaussianAttention.apply(query, key, value, 0.5, *module(query, case[1]))
    dense = ((query @ key.mT * 0.5 + dense_bias(query, module, *case[:2])).softmax(-1) @ value).transpose(1, 2)
    torch.testing.assert_close(fast, dense, atol=1e-10, rtol=0)
    leaves, direction = [query, key, value, *module.parameters()], torch.randn_like(dense)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, leaves, direction) for out in (fast, dense)), atol=1e-9, rtol=0
    )


@pytest.mark.parametrize("grid", [(3, 2), (3, 5)], ids=["kept", "recomputed"])
def test_gradcheck(grid):
    module, tensors = inputs((2, 3), grid, 2, True, batch=1)

    def attend(query, key, value, *_):
        return LeanGaussianAttention.apply(query, key, value, 0.5, *module(query, grid))

    assert torch.autograd.gradcheck(attend, (*tensors, *module.parameters()))


def test_at_zero_input_the_variance_is_one():
    module = GaussianBias(4, 1, (8, 8), False)
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    mask = module(torch.zeros(1, 1, 65, 4), (8, 8)).mask(torch.float32)[0, 0]
    assert mask[1, 1].item() == pytest.approx(0.693147)  # softplus(0)
    assert mask[1, 2].item() == pytest.approx(0.693147 * 0.634736, rel=1e-5)  # exp(-1 / 2.2)
    assert not mask[0].any()
    assert not mask[:, 0].any()


def test_the_bias_adds_2340_parameters_to_vit_base():
    with torch.device("meta"):
        plain, biased = (LocalityViTModel(LocalityViTConfig(use_gaussian_bias=flag)) for flag in (False, True))
    assert biased.num_parameters() - plain.num_parameters() == 2340


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_autocast_stays_near_float32(dtype, implementation):
    model = tiny(**LOCAT, num_register_tokens=2, attn_implementation=implementation)
    batch = {"pixel_values": torch.randn(4, 3, 12, 20), "labels": torch.tensor([0, 1, 2, 0])}
    expected = torch.autograd.grad(exact := model(**batch).loss, list(model.parameters()))
    with torch.autocast("cpu", dtype):
        loss = model(**batch).loss
    assert loss.item() == pytest.approx(exact.item(), rel=0.03)
    for (name, _), wanted, found in zip(
        model.named_parameters(), expected, torch.autograd.grad(loss, list(model.parameters())), strict=True
    ):
        if not name.endswith("k_proj.bias"):  # softmax makes its true gradient zero
            assert (found - wanted).norm() < 0.15 * wanted.norm(), name


def test_nothing_of_size_n_squared_is_kept_for_the_backward_pass():
    model, sizes = tiny(**LOCAT, image_size=64).train(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t):
        model(torch.randn(1, 3, 64, 64))
    assert max(sizes) < 257**2 / 4
