"""Refuses config values that are out of range or do not fit together, by name. Saved configs have passed these."""

import math

from transformers.activations import ACT2CLS

from ..models import LocalityConfig, LocalitySwinConfig, LocalityViTConfig, as_pair


def check_config(config: LocalityConfig) -> None:
    _require_at_least(config, 1, "patch_size", "num_channels")
    if config.hidden_act not in ACT2CLS:
        raise ValueError(f"`hidden_act` must be one of {', '.join(ACT2CLS)}; got {config.hidden_act!r}.")
    for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"):
        if not 0 <= getattr(config, name) < 1:
            raise ValueError(f"`{name}` must be at least 0 and below 1; got {getattr(config, name)}.")
    for name in ("layer_norm_eps", "initializer_range"):
        if not getattr(config, name) > 0:
            raise ValueError(f"`{name}` must be above 0; got {getattr(config, name)}.")
    if not isinstance(config.image_size, int) and len(config.image_size) != 2:
        raise ValueError(f"`image_size` must be one number or (height, width); got {config.image_size}.")
    if min(as_pair(config.image_size)) < config.patch_size:
        raise ValueError(f"`image_size` ({config.image_size}) is smaller than `patch_size` ({config.patch_size}).")
    if config.gaussian_bias_gate and not config.use_gaussian_bias:
        raise ValueError("`gaussian_bias_gate` needs `use_gaussian_bias=True`.")
    if isinstance(config, LocalitySwinConfig):
        _check_swin(config)
    else:
        _check_sizes_and_positions(config)
        _check_pooling(config)
        _check_readout_and_registers(config)


def _require_at_least(config: LocalityConfig, least: int, *names: str) -> None:
    for name in names:
        if getattr(config, name) < least:
            raise ValueError(f"`{name}` must be at least {least}; got {getattr(config, name)}.")


def _check_swin(config: LocalitySwinConfig) -> None:
    _require_at_least(config, 1, "embed_dim", "window_size")
    if len(config.depths) != len(config.num_heads) or min((*config.depths, *config.num_heads), default=0) < 1:
        raise ValueError("`depths` and `num_heads` must each list one positive number per stage.")
    for stage, heads in enumerate(config.num_heads):
        if config.embed_dim * 2**stage % heads:
            raise ValueError(f"`num_heads` ({config.num_heads}) must divide each stage's width, `embed_dim` * 2^stage.")
    if config.mlp_ratio * config.embed_dim < 1:
        raise ValueError(f"`mlp_ratio` is too small; got {config.mlp_ratio}.")


def _check_sizes_and_positions(config: LocalityViTConfig) -> None:
    _require_at_least(config, 1, "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    _require_at_least(config, 0, "num_register_tokens", "num_jumbo_tokens")
    width = config.hidden_size
    heads = config.num_attention_heads
    positions = config.position_embedding_type
    if width % heads:
        raise ValueError(f"`hidden_size` ({width}) must be a multiple of `num_attention_heads` ({heads}).")
    if positions in ("rope", "axial_rope") and width % (4 * heads):
        raise ValueError(f"`position_embedding_type='{positions}'` needs a head width that is a multiple of 4.")
    if config.register_position_embeddings and positions != "learned":
        raise ValueError("`register_position_embeddings` needs `position_embedding_type='learned'`.")
    if config.mimetic_init and (positions != "learned" or width % 4):
        raise ValueError("`mimetic_init` needs a learned position table, and a width that is a multiple of 4.")


def _check_pooling(config: LocalityViTConfig) -> None:
    pooling = config.pooling
    if config.num_jumbo_tokens and pooling not in ("cls", "prr"):
        raise ValueError("`num_jumbo_tokens` needs `pooling` to be cls or prr, which read the Jumbo token.")
    if not config.use_cls_token and pooling not in ("mean", "attention"):
        raise ValueError(f"Without a class token, `pooling` must be mean or attention; got {pooling!r}.")
    if pooling == "distilled" and not config.num_register_tokens:
        raise ValueError("`pooling='distilled'` reads the first register, so it needs `num_register_tokens`.")
    if config.normalize_after_pooling and (config.num_jumbo_tokens or pooling in ("cls_mean", "distilled")):
        raise ValueError("`normalize_after_pooling` needs a pooled vector that is as wide as one token.")
    if config.projection_dim is not None:
        _require_at_least(config, 1, "projection_dim")


def _check_readout_and_registers(config: LocalityViTConfig) -> None:
    depth = config.num_hidden_layers
    blocks = config.blocks_read
    if config.readout_blocks == [] or len(set(blocks)) < len(blocks) or min(blocks) < 1 or max(blocks) > depth:
        raise ValueError(f"`readout_blocks` must list different blocks from 1 to {depth}; got {config.readout_blocks}.")
    if not 0 <= config.readout_smoothing < math.inf:
        raise ValueError(f"`readout_smoothing` must be a number of at least 0; got {config.readout_smoothing}.")
    _require_at_least(config, 1, "num_test_time_registers")
    if config.register_neurons and config.num_register_tokens < config.num_test_time_registers:
        raise ValueError("`register_neurons` needs a register token for each of `num_test_time_registers`.")
    for pair in config.register_neurons or ():
        if len(pair) != 2 or not (0 <= pair[0] < depth and 0 <= pair[1] < config.intermediate_size):
            raise ValueError(f"`register_neurons` holds {pair}, which is not a (block, neuron) of this model.")
