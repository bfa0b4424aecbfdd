from importlib import import_module

import pytest
import torch
from torch.nn import functional as F

from modeling_locality import GaussianBias, LocalityViTConfig, LocalityViTModel, gaussian_attention, prr_pool
from modeling_locality.models import lean_attention
from modeling_locality.models.lean_attention import LeanGaussianAttention
from tests.support.formulas import dense_bias
from tests.support.models import LOCAT, build, scramble, tiny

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
    module = GaussianBias(4, heads, built_for, gated, gate_scale=0.7 if prefix == 3 else None).double()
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
    assert mask.stride() == (72, 1)  # SDPA on a GPU would copy rows of 65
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


def dense_attention(query, key, value, module, built_for, grid):
    return (query @ key.mT / 2 + dense_bias(query, module, built_for, grid)).softmax(-1) @ value


def test_the_public_parts_work_alone():
    module = GaussianBias(4, 2, (2, 3), gated=True)
    query, key = torch.randn(2, 2, 2, 8, 4)
    value = torch.randn(2, 2, 8, 5)
    closed = gaussian_attention(query, key, value, module(query, (2, 3)))
    torch.testing.assert_close(closed, F.scaled_dot_product_attention(query, key, value))
    closed.square().sum().backward()
    assert module.gate.grad.all()
    module.gate.data.fill_(-1)  # wide open
    output = gaussian_attention(query, key, value, module(query, (2, 3)))
    torch.testing.assert_close(output, dense_attention(query, key, value, module, (2, 3), (2, 3)))
    with torch.autocast("cpu"):
        mixed = gaussian_attention(query, key, value.bfloat16(), module(query, (2, 3)))
    torch.testing.assert_close(mixed, output.bfloat16(), atol=0.05, rtol=0.05)
    tokens = torch.randn(2, 5, 4)
    torch.testing.assert_close(prr_pool(tokens, 1), F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0])


def test_shapes_that_do_not_fit_are_refused():
    module, (query, key, value) = inputs((3, 3), (3, 3), 1, False)
    with pytest.raises(ValueError, match="16 tokens of a 4x4 grid"):
        module(query, (4, 4))
    with pytest.raises(ValueError, match="must share"):
        gaussian_attention(query, key[:, :, 1:], value[:, :, 1:], module(query, (3, 3)))


@pytest.mark.parametrize("grid", [(3, 2), (3, 5)], ids=["kept", "recomputed"])
def test_a_hessian_vector_product_is_the_formulas(grid):
    module, tensors = inputs((2, 3), grid, 2, False)
    leaves = [*tensors, *module.parameters()]
    directions = [torch.randn_like(leaf) for leaf in leaves]
    products = []
    for output in (
        gaussian_attention(*tensors, module(tensors[0], grid)),
        dense_attention(*tensors, module, (2, 3), grid),
    ):
        gradients = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        products.append(torch.autograd.grad(gradients, leaves, directions))
    torch.testing.assert_close(*products)


def test_torch_func_gives_each_images_gradient():
    model = tiny(**LOCAT)
    pixels, labels = torch.randn(2, 3, 16, 16), torch.tensor([0, 2])

    def loss(weights, image, label):
        return F.cross_entropy(torch.func.functional_call(model, weights, image[None]).logits, label[None])

    weights = dict(model.named_parameters())
    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, pixels, labels)
    for index in range(2):
        expected = torch.autograd.grad(loss(weights, pixels[index], labels[index]), list(weights.values()))
        torch.testing.assert_close([each[index] for each in found.values()], list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("at_once", [1, 2**26])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_gpus_path_has_the_formulas_gradients_and_keeps_no_mask(monkeypatch, at_once, frozen):
    paths = import_module("modeling_locality.models.gaussian_attention")
    monkeypatch.setattr(paths, "MASK_VALUES_AT_ONCE", at_once)
    module, tensors = inputs((4, 5), (6, 7), 3, True)
    tensors = [tensor.detach().requires_grad_(not frozen) for tensor in tensors]
    leaves = [leaf for leaf in (*tensors, *module.parameters()) if leaf.requires_grad]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t):
        found = paths._recomputed_attention(*tensors, module(tensors[0], (6, 7)), 0.0, 0.5)
    assert max(sizes) < 45**2
    expected = dense_attention(*tensors, module, (4, 5), (6, 7))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (found, expected)))


@pytest.mark.parametrize(
    ("variant", "blocks", "layer"), [("locat", [2], "layers.1"), ("swin", [3], "layers.1.blocks.0")]
)
def test_only_the_chosen_blocks_get_the_bias(variant, blocks, layer):
    model = build(variant, gaussian_bias_blocks=blocks)
    names = [name for name, module in model.base_model.named_modules() if isinstance(module, GaussianBias)]
    assert names == [f"{layer}.attention.gaussian"]
    assert model.config.to_dict()["format_version"] == 3
    with pytest.raises(Exception, match="`gaussian_bias_blocks` must list different blocks from 1"):
        build(variant, gaussian_bias_blocks=[0])


@pytest.mark.parametrize("hardware", [(), ("avx512_bf16",), ("avx512_bf16", "amx_bf16")])
def test_plain_attention_in_bfloat16_is_right_on_any_cpu(monkeypatch, hardware):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(hardware, True), raising=False)
    monkeypatch.setattr("modeling_locality.models.attention.SCORES_AT_ONCE", 3 * 17**2)
    model, pixels = tiny(num_hidden_layers=1), torch.randn(2, 3, 16, 16)
    exact = model(pixels, output_attentions=True).logits
    for trains in (True, False):
        with torch.autocast("cpu"), torch.set_grad_enabled(trains):
            torch.testing.assert_close(model(pixels).logits.float(), exact, atol=0.05, rtol=0.05)
