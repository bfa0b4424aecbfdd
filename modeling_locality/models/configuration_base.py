"""What the configs of all locality models share."""

from .requirements import MIN_TRANSFORMERS  # noqa: F401 (first, to check the version)

# isort: split
from collections.abc import Sequence
from typing import Any, ClassVar

from transformers import PreTrainedConfig
from transformers.backbone_utils import BackboneConfigMixin

FORMAT_VERSION = 1
NEWEST_FORMAT = 2  # written only for models that a reader of format 1 would load and then compute wrongly
SEGMENTATION_HEADS = ("linear", "mlp", "multiscale", "guided")


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    """(height, width) from one number or two."""
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


class LocalityConfig(BackboneConfigMixin, PreTrainedConfig):
    """Remote-code entries, backbone stages and range checks."""

    auto_classes: ClassVar[dict[str, str]] = {}
    _auto_class = "AutoConfig"

    def _finish(self, num_stages: int, kwargs: dict[str, Any]) -> None:
        # transformers records only the head that is saved; listing all lets any Auto class open any checkpoint.
        module = type(self).__module__.rpartition(".")[2]
        modeling = module.replace("configuration_", "modeling_")
        kwargs["auto_map"] = {
            "AutoConfig": f"{module}.{type(self).__name__}",
            **{auto_class: f"{modeling}.{name}" for auto_class, name in self.auto_classes.items()},
        }
        kwargs.pop("stage_names", None)
        self.stage_names = ["stem", *(f"stage{index + 1}" for index in range(num_stages))]
        self.set_output_features_output_indices(kwargs.pop("out_features", None), kwargs.pop("out_indices", None))
        super().__post_init__(**kwargs)

    @property
    def head_indices(self) -> list[int]:
        """The stages that the segmentation head reads; stage 0 is the embedding.

        `multiscale` and `guided` read `out_indices` when that lists several, and otherwise four evenly spaced ones.
        """
        last = len(self.stage_names) - 1
        if self.segmentation_head in ("linear", "mlp"):
            return [last]
        if len(self.out_indices) > 1:
            return [index % (last + 1) for index in self.out_indices]
        return sorted({-(-last * quarter // 4) for quarter in (1, 2, 3, 4)})

    def stages_behind(self, indices: Sequence[int]) -> list[int]:
        """Return the hidden states that the feature maps of these stages are made from."""
        return list(indices)

    def _require_choice(self, name: str, choices: Sequence[str]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"`{name}` must be one of {', '.join(choices)}; got {getattr(self, name)!r}.")

    def _require_at_least(self, least: int, *names: str) -> None:
        for name in names:
            if getattr(self, name) < least:
                raise ValueError(f"`{name}` must be at least {least}; got {getattr(self, name)}.")

    def _check_shared_fields(self) -> None:
        if self.format_version > NEWEST_FORMAT:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, from a newer release. "
                "Upgrade modeling-locality to load it."
            )
        self._require_at_least(1, "patch_size", "num_channels")
        self._require_choice("segmentation_head", SEGMENTATION_HEADS)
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
        if self.gaussian_bias_gate and not self.use_gaussian_bias:
            raise ValueError("`gaussian_bias_gate` needs `use_gaussian_bias=True`.")
