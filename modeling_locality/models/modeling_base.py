# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The base class of every locality model: how it loads and saves, and its optional outputs."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.utils import CONFIG_NAME, IMAGE_PROCESSOR_NAME

from .configuration_base import LocalityConfig
from .gaussian_attention import GAUSSIAN_FLASH, flash_kernel
from .gaussian_bias import GATE_SCALE, GaussianBias
from .heads import PatchHead
from .image_processing_locality import LocalityImageProcessor, at_size

HEAD_PREFIXES = ("classifier.", "patch_head.", "segmentation_head.")
_UNSUPPORTED_INPUTS = ("bool_masked_pos", "inputs_embeds", "noise")
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def gate_fields(had_bias: bool, has_bias: bool, gated: bool = True) -> dict[str, Any]:
    """Return the config fields that change along with `use_gaussian_bias` on trained weights."""
    if has_bias == had_bias or (has_bias and not gated):
        return {}
    if has_bias:  # The gate starts at 0, so the outputs stay the same.
        return {"gaussian_bias_gate": True, "gaussian_bias_gate_scale": GATE_SCALE}
    return {"gaussian_bias_gate": False, "gaussian_bias_gate_scale": None, "gaussian_bias_blocks": None}


class OptionalOutputs:
    """Reads a forward pass's keyword arguments, and collects the hidden states and attentions that they ask for.

    As in transformers, the hidden states that were not asked for are None.
    """

    def __init__(self, config: LocalityConfig, kwargs: dict[str, Any]) -> None:
        for name, value in kwargs.items():
            if value is not None and (name.endswith("mask") or name in _UNSUPPORTED_INPUTS):
                raise ValueError(f"This model takes no `{name}`: it always attends to every patch of `pixel_values`.")

        def option(name: str) -> Any:
            return getattr(config, name, False) if kwargs.get(name) is None else kwargs[name]

        self.wants_attentions = option("output_attentions")
        self.ties_last = option("tie_last_hidden_states")
        count = len(config.stage_names)
        selection = option("output_hidden_states")  # True, False, one index or several
        if selection is None or isinstance(selection, bool):
            selection = range(count if selection else 0)
        elif isinstance(selection, int):
            selection = [selection]
        self.stages = [index % count for index in selection if -count <= index < count]
        self.hidden_states: list[Tensor | None] = []
        self.attentions: list[Tensor] = []

    def add_stage(self, hidden_states: Tensor) -> None:
        self.hidden_states.append(hidden_states if len(self.hidden_states) in self.stages else None)

    def fields(self, last_hidden_state: Tensor) -> dict[str, tuple | None]:
        if self.ties_last and self.hidden_states[-1] is not None:
            self.hidden_states[-1] = last_hidden_state
        hidden_states = tuple(self.hidden_states) if self.stages else None
        return {"hidden_states": hidden_states, "attentions": tuple(self.attentions) or None}


class LocalityPreTrainedModel(PreTrainedModel):
    """The base of the ViT and Swin, with or without a head.

    Attributes:
        image_processor: The model's preprocessing, if it has one. It is loaded and saved with the weights.
    """

    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _can_compile_fullgraph = True
    image_processor: Any = None
    _loaded_preprocessing: dict[str, Any] | None = None

    def __init__(self, config: LocalityConfig) -> None:
        config.update_stages()
        config.validate()  # Overrides given to `from_pretrained` have not been checked yet.
        super().__init__(config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The Trainer counts labels in a float, which FSDP's hook would cast to float16, where it overflows.
        if isinstance(kwargs.get("num_items_in_batch"), Tensor):
            kwargs["num_items_in_batch"] = kwargs["num_items_in_batch"].long()
        return super().__call__(*args, **kwargs)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        # transformers takes any name with "flash" in it for a kernel on the Hub, and has no public way round that.
        if attn_implementation == GAUSSIAN_FLASH:
            flash_kernel()
            return GAUSSIAN_FLASH
        return super()._check_and_adjust_attn_implementation(attn_implementation, *args, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, GaussianBias) and module.gate is not None:
            init.zeros_(module.gate)
        elif isinstance(module, PatchHead):  # Its patches start as "nothing".
            init.zeros_(module.mean)
            init.ones_(module.std)
            init.zeros_(module.patch_classifier.weight)
            init.constant_(module.patch_classifier.bias, -3.0)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        *args: Any,
        config: Any = None,
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load as transformers does, along with the image processor.

        `use_gaussian_bias` adds the bias behind a closed gate, or removes it. `image_size` resizes the position table.
        Any other weight that the checkpoint lacks is refused, unless it belongs to a task head.
        """
        source = pretrained_model_name_or_path
        hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
        stored: dict[str, Any] = {}
        with suppress(OSError):  # An adapter's folder has no config of its own. transformers reports other failures.
            stored = {} if source is None else cls.config_class.get_config_dict(source, **hub)[0]

        new_size = None
        if stored.get("model_type") == cls.config_class.model_type:
            # An Auto class has already put the changes into `config`. Otherwise they are still keyword arguments.
            config = copy.deepcopy(config)
            fields = vars(config) if isinstance(config, PreTrainedConfig) else kwargs
            had_bias = stored.get("use_gaussian_bias", False)
            has_bias = fields.get("use_gaussian_bias", had_bias)
            gate = gate_fields(had_bias, has_bias, kwargs.get("gaussian_bias_gate", True))
            fields |= {name: (has_bias and fields.get(name)) or value for name, value in gate.items()}
            has_table = hasattr(cls.config_class, "grid")
            if has_table and fields.get("image_size", stored["image_size"]) != stored["image_size"]:
                new_size, fields["image_size"] = fields["image_size"], stored["image_size"]

        model, info = super().from_pretrained(source, *args, config=config, output_loading_info=True, **kwargs)
        _refuse_random_weights({*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])})
        if stored:
            model._load_image_processor(source, hub, new_size)
        if new_size is not None:
            model.base_model.set_image_size(new_size)
        return (model, info) if output_loading_info else model

    def _load_image_processor(self, source: Any, hub: dict[str, Any], new_size: int | Sequence[int] | None) -> None:
        with suppress(OSError):  # The checkpoint has none.
            settings, _ = LocalityImageProcessor.get_image_processor_dict(source, **hub)
            if settings.get("image_processor_type") == LocalityImageProcessor.__name__:
                processor = LocalityImageProcessor.from_dict(settings)
                self._loaded_preprocessing = processor.to_dict()
                if new_size is not None and processor.tile_size is None:
                    processor = at_size(processor, new_size)
                self.image_processor = self.fit_processor(processor)

    def fit_processor(self, processor: LocalityImageProcessor) -> LocalityImageProcessor:
        """Return another model's preprocessing as this model's task needs it."""
        return processor

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        """Save as transformers does, along with `image_processor`.

        A processor that only came with the checkpoint does not replace one that was just saved in the folder.
        """
        if self.image_processor is not None and is_main_process:
            is_inherited = self.image_processor.to_dict() == self._loaded_preprocessing
            if not (is_inherited and _has_newer_processor(Path(save_directory))):
                self.fit_processor(self.image_processor).save_pretrained(save_directory)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def _encode(self, pixel_values: Tensor, stages: Sequence[int], kwargs: dict[str, Any]) -> tuple[Any, dict]:
        """Run the encoder so that it keeps `stages`. Also return the optional outputs that `kwargs` ask for."""
        optional = OptionalOutputs(self.config, kwargs)
        needed = [*stages, *self.config.blocks_read, *optional.stages]
        kwargs = kwargs | {"output_hidden_states": needed, "tie_last_hidden_states": False, "return_dict": True}
        outputs = self.base_model(pixel_values, **kwargs)
        for hidden_states in outputs.hidden_states:
            optional.add_stage(hidden_states)
        return outputs, optional.fields(outputs.last_hidden_state) | {"attentions": outputs.attentions}


def _has_newer_processor(folder: Path) -> bool:
    """Say whether a processor was saved in `folder` after any model there."""
    processor, config = folder / IMAGE_PROCESSOR_NAME, folder / CONFIG_NAME
    return processor.exists() and (not config.exists() or processor.stat().st_mtime_ns > config.stat().st_mtime_ns)


def _refuse_random_weights(missing: set[str]) -> None:
    """Refuse a checkpoint that lacks anything but a task head, or a block's whole Gaussian bias with its gate."""
    for name in sorted(missing):
        block, is_bias, _ = name.partition(".gaussian.")
        is_new_bias = is_bias and {f"{block}.gaussian.gate", f"{block}.gaussian.variance.weight"} <= missing
        if not is_new_bias and not name.startswith(HEAD_PREFIXES):
            raise ValueError(f"The checkpoint has no fitting weights for {name}. Use `modeling_locality.convert`.")
