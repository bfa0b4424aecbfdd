# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""What the configs of the locality ViT and Swin share."""

# ruff: noqa: E402 (an old transformers must get the advice below before any import fails)
from transformers.utils.versions import require_version

MIN_TRANSFORMERS = "5.10"
require_version(f"transformers>={MIN_TRANSFORMERS}", "This model's code needs it: `pip install -U transformers`.")

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from transformers import PreTrainedConfig
from transformers.activations import ACT2CLS
from transformers.backbone_utils import BackboneConfigMixin

NEWEST_FORMAT = 3
SEGMENTATION_HEADS = ("linear", "mlp", "multiscale", "guided")


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


class LocalityConfig(BackboneConfigMixin, PreTrainedConfig):
    """The base of both configs. It refuses values that are out of range or do not fit together, by name."""

    _auto_class = "AutoConfig"
    auto_classes: ClassVar[dict[str, str]]  # the name of each Auto class's model
    choices: ClassVar[dict[str, tuple[str, ...]]]  # the values that each text option can take
    classification_head = "linear"  # Only the ViT has a choice.
    keys_to_ignore_at_inference = ["heatmaps"]  # So the Trainer's predictions are the logits alone.
    apply_layernorm = reshape_hidden_states = True  # The backbone reads these two as `Dinov2Backbone` does.

    def __post_init__(self, **kwargs: Any) -> None:
        # transformers records only the saved head. Listing every head lets any Auto class open any checkpoint.
        kwargs["auto_map"] = {auto: f"modeling_{self.model_type}.{name}" for auto, name in self.auto_classes.items()}
        kwargs["auto_map"]["AutoConfig"] = f"configuration_{self.model_type}.{type(self).__name__}"
        kwargs.pop("stage_names", None)
        self.stage_names = self._current_stage_names()
        self.set_output_features_output_indices(kwargs.pop("out_features", None), kwargs.pop("out_indices", None))
        super().__post_init__(**kwargs)

    def _current_stage_names(self) -> list[str]:
        return ["stem"] + [f"stage{index + 1}" for index in range(self.num_hidden_layers)]

    def update_stages(self) -> None:
        """Follow a depth that has changed since the config was built. A backbone of the last stage stays one."""
        if self.stage_names != self._current_stage_names():
            indices = None if self.out_features == self.stage_names[-1:] else self.out_indices
            self.stage_names = self._current_stage_names()
            self.set_output_features_output_indices(None, indices)

    @property
    def biased_blocks(self) -> Sequence[int]:
        """The blocks, counted from 1, that have the Gaussian bias."""
        if not self.use_gaussian_bias:
            return ()
        return self.gaussian_bias_blocks or range(1, self.num_blocks + 1)

    def needed_format(self) -> int:
        """Return the oldest format whose readers would not ignore one of this config's options."""
        return 3 if self.gaussian_bias_blocks or self.gaussian_bias_gate_scale else 1

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"format_version": max(self.format_version, self.needed_format())}

    def validate_options(self) -> None:
        if self.format_version > NEWEST_FORMAT:
            raise ValueError(f"Upgrade modeling-locality to load a checkpoint of format version {self.format_version}.")
        for name, choices in (self.choices | {"segmentation_head": SEGMENTATION_HEADS}).items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` must be one of {', '.join(choices)}; got {getattr(self, name)!r}.")
        self._check_ranges()
        self._check_architecture()
        self._check_gaussian_bias()

    def _check_architecture(self) -> None:
        """Check the fields that only the ViT, or only Swin, has."""

    def _check_ranges(self) -> None:
        self._require_at_least(1, "patch_size", "num_channels")
        if self.hidden_act not in ACT2CLS:
            raise ValueError(f"`hidden_act` must be one of {', '.join(ACT2CLS)}; got {self.hidden_act!r}.")
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"`{name}` must be at least 0 and below 1; got {getattr(self, name)}.")
        for name in ("layer_norm_eps", "initializer_range"):
            if not getattr(self, name) > 0:
                raise ValueError(f"`{name}` must be above 0; got {getattr(self, name)}.")
        if not isinstance(self.image_size, int) and len(self.image_size) != 2:
            raise ValueError(f"`image_size` must be one number or (height, width); got {self.image_size}.")
        if min(as_pair(self.image_size)) < self.patch_size:
            raise ValueError(f"`image_size` ({self.image_size}) is smaller than `patch_size` ({self.patch_size}).")

    def _check_gaussian_bias(self) -> None:
        for name in ("gaussian_bias_gate", "gaussian_bias_blocks"):
            if getattr(self, name) and not self.use_gaussian_bias:
                raise ValueError(f"`{name}` needs `use_gaussian_bias=True`.")
        self._require_blocks("gaussian_bias_blocks")
        scale = self.gaussian_bias_gate_scale
        if scale is not None and not (self.gaussian_bias_gate and 0 < scale < math.inf):
            raise ValueError(f"`gaussian_bias_gate_scale` must be above 0 and needs `gaussian_bias_gate`; got {scale}.")

    def _require_blocks(self, name: str) -> None:
        blocks = getattr(self, name)
        if blocks is None:
            return
        if not blocks or len(set(blocks)) < len(blocks) or min(blocks) < 1 or max(blocks) > self.num_blocks:
            raise ValueError(f"`{name}` must list different blocks from 1 to {self.num_blocks}; got {blocks}.")

    def _require_at_least(self, least: int, *names: str) -> None:
        for name in names:
            if getattr(self, name) < least:
                raise ValueError(f"`{name}` must be at least {least}; got {getattr(self, name)}.")
