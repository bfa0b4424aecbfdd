"""Models of no known family, whose layout a forward pass must show."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import modeling_locality as ml
from tests.support.formulas import assert_metrics, naive_metrics
from tests.support.models import scramble

PIXELS = torch.randn(2, 3, 8, 16, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4, "image_size": 16}


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.qkv, self.mlp = kind, nn.Linear(8, 24), nn.Linear(8, 8)
        self.gaussian = ml.GaussianBias(4, 2, (2, 4)) if kind == "gaussian" else None
        self.stock = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, tokens):
        query, key, value = self.qkv(tokens).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / 2
        if self.kind == "gaussian":
            gaussian = self.gaussian(query, (2, 4))
            scores = scores + gaussian.mask(scores.dtype)
            attended = ml.gaussian_attention(query, key, value, gaussian).transpose(1, 2).flatten(2)
        else:
            attended = F.scaled_dot_product_attention(query=query, key=key, value=value).transpose(1, 2).flatten(2)
        self.probabilities = scores.softmax(-1)
        self.output = tokens + self.mlp(attended)
        return self.output


class StockBlock(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, tokens):
        attended, self.probabilities = self.attention(tokens, tokens, tokens, average_attn_weights=False)
        self.output = tokens + attended
        return self.output


class OwnViT(nn.Module):
    def __init__(self, kind="sdpa", before=1, after=0, linear=False, depth=2):
        super().__init__()
        self.cut = nn.Linear(48, 8) if linear else nn.Conv2d(3, 8, 4, 4)
        self.before, self.after = (nn.Parameter(torch.randn(1, count, 8)) for count in (before, after))
        self.blocks = nn.Sequential(*((StockBlock if kind == "stock" else Block)(kind) for _ in range(depth)))
        self.norm = nn.LayerNorm(8)

    def patches(self, pixels):
        if isinstance(self.cut, nn.Linear):
            return self.cut(F.unfold(pixels, 4, stride=4).mT)
        return self.cut(pixels).flatten(2).mT

    def forward(self, pixels):
        before, after = (tokens.expand(len(pixels), -1, -1) for tokens in (self.before, self.after))
        return self.norm(self.blocks(torch.cat([before, self.patches(pixels), after], 1)))[:, 0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "gaussian", "before": 3},
        {"kind": "stock"},
        {"linear": True, "before": 0},
        {"after": 2},
        {"depth": 1},
    ],
    ids=str,
)
def test_a_users_own_vit_has_the_metrics_of_its_attention_maps(options, tmp_path):
    model = scramble(OwnViT(**options))
    result = ml.analyze(model, PIXELS, output_dir=tmp_path if options.get("after") else None)
    model(PIXELS)
    before, after = model.before.shape[1], model.after.shape[1]
    order = [*range(before), *range(before + 8, before + 8 + after), *range(before, before + 8)]
    maps = [block.probabilities.detach()[:, :, order][..., order] for block in model.blocks]
    states = [block.output.detach()[:, order] for block in model.blocks]
    assert_metrics(result.summary, naive_metrics(maps, states, (2, 4), before + after, 4))
    assert ("gaussian_strength" in result.to_dict()) == (options.get("kind") == "gaussian")


def test_what_a_forward_pass_leaves_open_is_asked_for():
    class MeanAsCls(OwnViT):
        def patches(self, pixels):
            patches = super().patches(pixels)
            return torch.cat([patches.mean(1, keepdim=True), patches], 1)

    class ByColumns(OwnViT):
        def patches(self, pixels):
            return self.cut(pixels).mT.flatten(2).mT

    class Pooled(OwnViT):
        def patches(self, pixels):
            return F.avg_pool2d(pixels, 4).flatten(2).mT.repeat(1, 1, 3)[..., :8]

    class Scaled(OwnViT):
        def forward(self, pixels):
            return self.blocks[1](2 * self.blocks[0](self.patches(pixels)))

    scaled = Scaled()
    cases = [(MeanAsCls(before=0), {"num_prefix_tokens": 1}), (Pooled(), {"grid": (2, 4)})]
    for model, hints in [*cases, (scaled, {"blocks": scaled.blocks})]:
        with pytest.raises(ml.UserError, match=f"`{next(iter(hints))}`"):
            ml.analyze(model, PIXELS)
        assert ml.analyze(model, PIXELS, **hints).layouts[0].grid == (2, 4)
    with pytest.raises(ml.UserError, match="row by row"):
        ml.analyze(ByColumns(), PIXELS)
    with pytest.raises(ml.UserError, match="never calls"):
        ml.analyze(nn.Conv2d(3, 3, 1), PIXELS)


def test_ijepa_has_the_metrics_of_its_attention_maps():
    model = scramble(hf.IJepaModel(hf.IJepaConfig(**SIZES, intermediate_size=8, attn_implementation="eager")))
    outputs = model(PIXELS, interpolate_pos_encoding=True, output_attentions=True, output_hidden_states=True)
    expected = naive_metrics([each.detach() for each in outputs.attentions], [], (2, 4), 0, 4)
    del expected["outlier_fraction"]
    assert_metrics(ml.analyze(model, PIXELS).summary, expected)
    assert model.config._attn_implementation == "eager"


def test_eomts_queries_join_the_prefix_in_its_last_blocks(tmp_path):
    config = hf.EomtConfig(**SIZES, num_blocks=1, num_queries=3, num_register_tokens=2, attn_implementation="eager")
    model = scramble(hf.EomtForUniversalSegmentation(config))
    maps = []
    for layer in model.layers:
        layer.attention.register_forward_hook(lambda module, args, output: maps.append(output[1]))
    pixels = torch.randn(2, 3, 16, 16)
    model(pixels)
    expected = naive_metrics([maps[2].detach()], [], (4, 4), 6, 4)
    result = ml.analyze(model, pixels, output_dir=tmp_path)
    assert [layout.num_prefix for layout in result.layouts] == [3, 3, 6]
    assert "4x4 + 3 or 6" in (tmp_path / "report.html").read_text()
    assert result.summary["mad"][2] == pytest.approx(expected["mad"][0], abs=1e-5)


def test_the_callback_follows_a_users_own_vit_under_the_stock_trainer(tmp_path):
    class Classifier(OwnViT):
        def forward(self, pixel_values, labels=None):
            logits = super().forward(pixel_values)
            return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}

    model = Classifier("gaussian")
    rows = [{"pixel_values": image, "labels": 1} for image in PIXELS]
    callback = ml.LocalityCallback(blocks=model.blocks)
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, use_cpu=True), eval_dataset=rows, callbacks=[callback])
    assert trainer.evaluate()["eval_min_mad"] == pytest.approx(ml.analyze(model, PIXELS).summary["min_mad"])
