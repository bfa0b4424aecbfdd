"""RoPE, Jumbo and Swin against implementations that share no code with ours, and that need no outside data."""

import json

import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_file
from torch.nn import functional as F

from modeling_locality import LocalityViTModel, convert
from tests.support.formulas import dense_bias
from tests.support.models import scramble, tiny


@pytest.mark.parametrize("size", [(16, 16), (8, 28)])
@torch.no_grad()
def test_rope_is_timms(tmp_path, size):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    theirs = scramble(timm.create_model("vit_small_patch16_rope_mixed_224", **sizes, dynamic_img_size=True))
    save_file(
        {name: tensor.contiguous() for name, tensor in theirs.state_dict().items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "locatvit_tiny_rope_mixed", "model_args": sizes}))
    pixels = torch.randn(2, 3, *size)
    ours = convert(tmp_path).base_model(pixels).last_hidden_state
    torch.testing.assert_close(ours, theirs.forward_features(pixels), atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_jumbo_is_its_formulas():
    model = tiny(LocalityViTModel, num_jumbo_tokens=3, layerscale_value=0.5, use_gaussian_bias=True, pooling="prr")
    weights, pixels = model.state_dict(), torch.randn(2, 3, 16, 16)

    def linear(name, inputs):
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, inputs, eps):
        return F.layer_norm(inputs, inputs.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], eps)

    def mlp(name, inputs):
        return linear(f"{name}.fc2", F.gelu(linear(f"{name}.fc1", inputs)))

    def heads(tokens):
        return tokens.view(2, 19, 2, 8).transpose(1, 2)

    def attend(query, key, value, bias=0):
        return ((query @ key.mT / 8**0.5 + bias).softmax(-1) @ value).transpose(1, 2).reshape(2, 19, 16)

    patches = model.embeddings.projection(pixels).flatten(2).mT + weights["embeddings.position_embeddings"]
    tokens = torch.cat([weights["embeddings.cls_token"].expand(2, 3, 16), patches], dim=1)
    for index, layer in enumerate(model.layers):
        block = f"layers.{index}"
        normed = norm(f"{block}.layernorm_before", tokens, 1e-6)
        query, key, value = (heads(linear(f"{block}.attention.{part}_proj", normed)) for part in "qkv")
        attended = attend(query, key, value, dense_bias(query, layer.attention.gaussian, (4, 4), (4, 4)))
        tokens = tokens + weights[f"{block}.attention_scale.scale"] * linear(f"{block}.attention.o_proj", attended)
        wide, patches = tokens[:, :3].reshape(2, 48), tokens[:, 3:]
        wide = wide + weights[f"{block}.jumbo_scale.scale"] * mlp(
            "jumbo_mlp", norm(f"{block}.jumbo_layernorm", wide, 1e-5)
        )
        narrow = mlp(f"{block}.mlp", norm(f"{block}.layernorm_after", patches, 1e-6))
        tokens = torch.cat([wide.view(2, 3, 16), patches + weights[f"{block}.mlp_scale.scale"] * narrow], dim=1)
    wide = norm("jumbo_layernorm", tokens[:, :3].reshape(2, 48), 1e-5)
    tokens = torch.cat([wide.view(2, 3, 16), norm("layernorm", tokens[:, 3:], 1e-5)], dim=1)

    outputs = model(pixels)
    torch.testing.assert_close(outputs.last_hidden_state, tokens, atol=1e-5, rtol=1e-5)
    refined = attend(heads(tokens), heads(tokens), heads(tokens))
    torch.testing.assert_close(outputs.pooler_output, refined[:, :3].reshape(2, 48), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("size", [(32, 32), (27, 45)], ids=["whole-windows", "padded"])
@torch.no_grad()
def test_swin_is_transformers_with_the_dense_bias_added_to_its_mask(size):
    config = hf.SwinConfig(image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
    theirs = scramble(hf.SwinModel(config))
    ours = convert(theirs, use_gaussian_bias=True, gaussian_bias_gate=False)
    biases = {
        their_block.attention: scramble(our_block.attention.gaussian)
        for their_stage, our_stage in zip(theirs.encoder.layers, ours.layers, strict=True)
        for their_block, our_block in zip(their_stage.blocks, our_stage.blocks, strict=True)
    }

    def attention(module, query, key, value, mask, **_):
        mask = mask + dense_bias(query, biases[module], (4, 4), (4, 4))
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None

    hf.AttentionInterface.register("with_dense_bias", attention)
    theirs.set_attn_implementation("with_dense_bias")
    pixels = torch.randn(2, 3, *size)
    torch.testing.assert_close(ours(pixels).last_hidden_state, theirs(pixels).last_hidden_state, atol=1e-5, rtol=1e-5)
