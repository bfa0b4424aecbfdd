"""What the locality ViT and Swin share: the Gaussian bias, PRR, attention, the losses and the task heads."""

# ruff: noqa: E402 (an old transformers must get the advice below before any import fails)
from transformers.utils.versions import require_version

MIN_TRANSFORMERS = "5.4"
require_version(f"transformers>={MIN_TRANSFORMERS}", "This model's code needs it: `pip install -U transformers`.")

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.backbone_utils import BackboneConfigMixin, BackboneMixin
from transformers.modeling_outputs import BackboneOutput, ImageClassifierOutput, SemanticSegmenterOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES
from transformers.utils import can_return_tuple

NEWEST_FORMAT = 2
IGNORE = -100  # The Trainer leaves only this label out of `num_items_in_batch`.
MIN_EXPONENT = -30.0  # exp(-30) is as good as 0, and keeps products clear of slow denormal floats.
HEAD_PREFIXES = ("classifier.", "segmentation_head.")
NEEDS_PACKAGE = "needs the modeling-locality package: `import modeling_locality` before you load the model."
Grid = tuple[int, int]  # rows and columns of patches


class Extensions:
    """The one seam to the modeling-locality package, which sets these on import. A loaded model needs none of them."""

    check_config: Callable | None = None
    fast_attention: Callable | None = None
    initialize_mimetic: Callable | None = None
    lean_segmentation_loss: Callable | None = None
    lean_argmax: Callable | None = None
    read_image: Callable | None = None


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


class LocalityConfig(BackboneConfigMixin, PreTrainedConfig):
    _auto_class = "AutoConfig"
    auto_classes: ClassVar[dict[str, str]]  # the name of each Auto class's model
    choices: ClassVar[dict[str, tuple[str, ...]]]  # the values that each text option can take
    apply_layernorm = reshape_hidden_states = True  # The backbone reads these two as `Dinov2Backbone` does.

    def __post_init__(self, **kwargs: Any) -> None:
        # transformers records only the saved head. Listing every head lets any Auto class open any checkpoint.
        kwargs["auto_map"] = {auto: f"modeling_{self.model_type}.{name}" for auto, name in self.auto_classes.items()}
        kwargs["auto_map"]["AutoConfig"] = f"configuration_{self.model_type}.{type(self).__name__}"
        kwargs.pop("stage_names", None)
        self.stage_names = ["stem"] + [f"stage{index + 1}" for index in range(self.num_hidden_layers)]
        self.set_output_features_output_indices(kwargs.pop("out_features", None), kwargs.pop("out_indices", None))
        super().__post_init__(**kwargs)

    def validate_options(self) -> None:
        if self.format_version > NEWEST_FORMAT:
            raise ValueError(f"Upgrade modeling-locality to load a checkpoint of format version {self.format_version}.")
        for name, choices in (self.choices | {"segmentation_head": tuple(HEADS)}).items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` must be one of {', '.join(choices)}; got {getattr(self, name)!r}.")
        if Extensions.check_config is not None:
            Extensions.check_config(self)


class Gaussian(NamedTuple):
    """Each query's Gaussian over the grid: bias = strength * exp(row_rate * dy^2) * exp(column_rate * dx^2)."""

    strength: Tensor  # (batch, heads, 1, queries), and 0 for CLS and registers
    row_rate: Tensor  # (batch, heads, 1, queries): -1 / (2 variance)
    column_rate: Tensor
    row_offsets: Tensor  # (rows, queries): dy^2 from each query to each row
    column_offsets: Tensor  # (columns, queries): dx^2 from each query to each column

    def factors(self) -> tuple[Tensor, Tensor]:
        rows = (self.row_rate * self.row_offsets).clamp_min_(MIN_EXPONENT).exp_()
        columns = (self.column_rate * self.column_offsets).clamp_min_(MIN_EXPONENT).exp_()
        return rows, columns

    def mask(self, dtype: torch.dtype) -> Tensor:
        """Return the bias as a (batch, heads, queries, keys) additive mask. Keys that are not patches get 0."""
        rows, columns = self.factors()
        bias = (self.strength * rows).mT.contiguous().unsqueeze(-1) * columns.mT.contiguous().unsqueeze(-2)
        bias = bias.flatten(-2).to(dtype)
        return F.pad(bias, (bias.shape[-2] - bias.shape[-1], 0))


class GaussianBias(nn.Module):
    """LocAt's Gaussian attention bias (arXiv 2603.04892): each query predicts two variances and a strength."""

    def __init__(self, head_dim: int, num_heads: int, grid: Grid, gated: bool) -> None:
        super().__init__()
        self.variance = nn.Linear(head_dim, 2)
        self.strength = nn.Linear(head_dim, 1)
        self.gate = nn.Parameter(torch.empty(num_heads)) if gated else None
        self.shorter_side, self.longer_side = sorted(grid)  # of the grid that the model is built for
        self.eps = 0.1  # is added to each variance, and doubles on large grids as in the authors' code
        while (self.longer_side - 1) ** 2 / (2 * self.eps**2) > 32_500:
            self.eps *= 2

    def _project(self, query: Tensor) -> Tensor:
        """Apply both layers in the queries' dtype. An adapter such as LoRA acts only if its layer is called."""
        layers = (self.variance, self.strength)
        if any(type(layer) is not nn.Linear for layer in layers):
            return torch.cat([layer(query.to(layer.weight.dtype)) for layer in layers], dim=-1).to(query.dtype)
        weight = torch.cat([self.variance.weight, self.strength.weight]).to(query.dtype)
        return F.linear(query, weight, torch.cat([self.variance.bias, self.strength.bias]).to(query.dtype))

    def predict(self, query: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the (batch, heads, 2, queries) variances in patches^2, and (batch, heads, 1, queries) strengths."""
        with torch.autocast(query.device.type, enabled=False):
            raw = self._project(at_least_float32(query.transpose(1, 2))).permute(0, 2, 3, 1).contiguous()
        raw_variance, raw_strength = raw.split([2, 1], dim=2)
        area = self.longer_side**2
        shorter: Any = min(grid) if isinstance(sum(grid), int) else torch.sym_min(*grid)  # An export has symbols here.
        max_variance = area * shorter / self.shorter_side  # grows with the input's grid
        variance = max_variance * torch.sigmoid(raw_variance - math.log(max(area - 1, 1))) + self.eps  # starts near 1
        strength = F.softplus(raw_strength)
        if self.gate is not None:
            strength = strength * self.gate.to(raw.dtype).view(-1, 1, 1)
        return variance, strength

    def forward(self, query: Tensor, grid: Grid) -> Gaussian:
        rows, columns = grid
        variance, strength = self.predict(query, grid)
        row_rate, column_rate = (-0.5 / variance).split(1, dim=2)
        patch = torch.arange(query.shape[2], device=query.device) - (query.shape[2] - rows * columns)  # < 0: no patch
        row = patch.clamp_min(0) // columns
        column = patch.clamp_min(0) - row * columns  # ONNX cannot export `%` by a dynamic size.
        dy = (torch.arange(rows, device=query.device)[:, None] - row).abs().clamp_max(self.longer_side - 1)
        dx = (torch.arange(columns, device=query.device)[:, None] - column).abs().clamp_max(self.longer_side - 1)
        return Gaussian(strength * (patch >= 0), row_rate, column_rate, (dy * dy).to(variance), (dx * dx).to(variance))


def prr_pool(tokens: Tensor, num_heads: int, num_queries: int) -> Tensor:
    """Return the first `num_queries` tokens after PRR (LocAt, arXiv 2603.04892): softmax(X X^T / sqrt(d)) X per head.

    Patch Representation Refinement has no weights. It sends the classifier's gradient unevenly to every patch.
    """
    heads = split_heads(tokens, num_heads)
    scores = (heads[:, :, :num_queries] * heads.shape[-1] ** -0.5) @ heads.mT
    return (scores.softmax(-1) @ heads).transpose(1, 2).flatten(2)


def split_heads(tokens: Tensor, num_heads: int) -> Tensor:
    return tokens.unflatten(-1, (num_heads, -1)).transpose(1, 2)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class LocalityAttention(nn.Module):
    is_causal = False  # transformers' SDPA function assumes causal attention otherwise.

    def __init__(self, config: LocalityConfig, width: int, num_heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.config = config
        self.num_heads = num_heads
        self.head_dim = width // num_heads
        self.scaling = self.head_dim**-0.5
        self.attention_dropout = config.attention_probs_dropout_prob
        self.q_proj = nn.Linear(width, width, bias=qkv_bias)
        self.k_proj = nn.Linear(width, width, bias=qkv_bias)
        self.v_proj = nn.Linear(width, width, bias=qkv_bias)
        self.o_proj = nn.Linear(width, width)

    def project(self, tokens: Tensor) -> list[Tensor]:
        return [split_heads(layer(tokens), self.num_heads) for layer in (self.q_proj, self.k_proj, self.v_proj)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, gaussian: Gaussian | None, mask: Tensor | None, eager: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return softmax(q k^T / sqrt(d) + Gaussian + mask) v, and with `eager` also the attention probabilities."""
        implementation = "eager" if eager else self.config._attn_implementation
        dropout = self.attention_dropout if self.training else 0.0
        if implementation == "sdpa" and mask is None and Extensions.fast_attention is not None:
            output = Extensions.fast_attention(self, query, key, value, gaussian, dropout)
            if output is not None:
                return output, None
        if gaussian is not None:
            mask = gaussian.mask(query.dtype) if mask is None else gaussian.mask(query.dtype) + mask
        trains_inputs = query.requires_grad or key.requires_grad or value.requires_grad
        trains_mask_alone = mask is not None and mask.requires_grad and not trains_inputs  # SDPA cannot on MPS.
        if implementation == "eager" or (implementation == "sdpa" and trains_mask_alone):
            scores = (query * self.scaling) @ key.mT
            scores = scores if mask is None else scores + mask
            probabilities = F.dropout(at_least_float32(scores).softmax(-1).to(value.dtype), dropout)
            return (probabilities @ value).transpose(1, 2), probabilities
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, None)
        output, probabilities = attention(self, query, key, value, mask, scaling=self.scaling, dropout=dropout)
        if torch.compiler.is_exporting():  # ONNX may replace SDPA by a kernel with another memory layout.
            output = output.clone(memory_format=torch.contiguous_format)
        return output, probabilities


class OptionalOutputs:
    """Collects the hidden states and attentions that a caller asked for. As in transformers, the others are None."""

    def __init__(self, config: LocalityConfig, kwargs: dict[str, Any]) -> None:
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


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = IGNORE) -> Tensor:
    """Return the mean loss of class ids or soft targets. It is 0, not NaN, when every label is ignored."""
    logits = at_least_float32(logits)
    if labels.shape == logits.shape:
        return F.cross_entropy(logits, labels.to(logits.dtype))
    if labels.is_floating_point():
        raise ValueError(f"`labels` must be integer ids, or soft targets of shape {logits.shape}; got {labels.shape}.")
    ids = labels.long().masked_fill(labels.long() == ignore_index, IGNORE)
    return F.cross_entropy(logits, ids, reduction="none").sum() / (ids != IGNORE).sum().clamp_min(1)


def classification_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """Return the mean loss. Unlike in transformers, float labels are soft targets unless `problem_type` differs."""
    logits = at_least_float32(logits)
    if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
        return F.mse_loss(logits, labels.to(logits.dtype).reshape(logits.shape))
    if problem_type == "multi_label_classification":
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
    is_column_of_ids = labels.shape == (len(logits), 1) and not labels.is_floating_point()
    return cross_entropy(logits, labels[:, 0] if is_column_of_ids else labels)


def share_of_step(loss: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Weigh a batch's mean loss by its share of the labels in all accumulated batches and processes."""
    if num_items_in_batch is None:
        return loss
    return loss * ((labels != IGNORE).sum() / torch.as_tensor(num_items_in_batch).clamp_min(1))


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    if not torch.compiler.is_exporting() and maps.shape[-2:] == tuple(size):  # An export must serve every size.
        return maps
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


class ProbeHead(nn.Module):
    """`linear` is a 1x1 convolution. `mlp` is LocAt's probe, which has a hidden layer and skips the final LayerNorm."""

    def __init__(self, config: LocalityConfig, widths: Sequence[int]) -> None:
        super().__init__()
        is_linear = config.segmentation_head == "linear"
        self.hidden = nn.Sequential() if is_linear else conv_block(widths[-1], 512, kernel=1, groups=1)
        self.predictor = nn.Conv2d(widths[-1] if is_linear else 512, config.num_labels, 1)

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        return self.predictor(self.hidden(features[-1]))


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 8) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - stride) // 2)
    return nn.Sequential(convolution, nn.GroupNorm(groups, outputs), nn.GELU())


class MultiscaleHead(nn.Module):
    """A wide MLP over several stages, plus a correction at 4x the resolution that follows the photo's own edges."""

    def __init__(self, config: LocalityConfig, widths: Sequence[int]) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(width, 512, 1) for width in widths)
        self.fuse = nn.Sequential(nn.GroupNorm(1, 512), nn.GELU())
        self.predictor = nn.Conv2d(512, config.num_labels, 1)
        self.upsample = nn.Sequential(nn.Conv2d(512, 256, 1), nn.PixelShuffle(2), conv_block(64, 64))
        self.detail = nn.Sequential(conv_block(config.num_channels, 32, kernel=4, stride=2), conv_block(32, 64))
        self.correction = nn.Sequential(conv_block(64, 64), nn.Conv2d(64, config.num_labels, 1))

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        rows, columns = features[len(features) // 2].shape[-2:]  # In Swin, this stage has stride 16.
        pairs = zip(self.projections, features, strict=True)
        fused = self.fuse(sum(resize(project(maps), (rows, columns)) for project, maps in pairs))
        fine = (4 * rows, 4 * columns)
        detail = self.detail(resize(pixel_values.to(features[0].dtype), (8 * rows, 8 * columns)))
        return resize(self.predictor(fused), fine) + self.correction(resize(self.upsample(fused), fine) + detail)


class GuidedHead(nn.Module):
    """A narrow `MultiscaleHead` that trains fast on a CPU. Each token draws 4x4 cells, which the photo corrects."""

    def __init__(self, config: LocalityConfig, widths: Sequence[int]) -> None:
        super().__init__()
        self.projection = nn.Linear(sum(widths), 256)
        self.neighbours = nn.Conv2d(256, 256, 3, padding=1, groups=256)
        self.norm = nn.LayerNorm(256)
        self.predictor = nn.Linear(256, config.num_labels)
        self.cells = nn.Linear(256, 4 * 4 * 32)
        stem = nn.Conv2d(config.num_channels, 16, 4, stride=2, padding=1)
        self.detail = nn.Sequential(stem, nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU())
        self.correction = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, config.num_labels, 1))

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        rows, columns = features[len(features) // 2].shape[-2:]
        tokens = self.projection(torch.cat([resize(maps, (rows, columns)).movedim(1, 3) for maps in features], dim=3))
        tokens = F.gelu(self.norm(tokens + self.neighbours(tokens.movedim(3, 1)).movedim(1, 3)))
        photo = pixel_values.to(self.norm.weight.dtype)
        if not torch.compiler.is_exporting():
            photo = photo.contiguous(memory_format=torch.channels_last)
        fine = F.pixel_shuffle(self.cells(tokens).movedim(3, 1), 4)
        fine = fine + self.detail(resize(photo, (8 * rows, 8 * columns)))
        return resize(self.predictor(tokens).movedim(3, 1), (4 * rows, 4 * columns)) + self.correction(fine)


HEADS = {"linear": ProbeHead, "mlp": ProbeHead, "multiscale": MultiscaleHead, "guided": GuidedHead}


class LocalityPreTrainedModel(PreTrainedModel):
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _can_compile_fullgraph = True
    image_processor: Any = None  # `convert` sets it, and it is then saved with the model.

    def __init__(self, config: LocalityConfig) -> None:
        config.validate()  # Overrides given to `from_pretrained` have not been checked yet.
        super().__init__(config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The Trainer counts labels in a float, which FSDP's hook would cast to float16, where it overflows.
        if isinstance(kwargs.get("num_items_in_batch"), Tensor):
            kwargs["num_items_in_batch"] = kwargs["num_items_in_batch"].long()
        return super().__call__(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Load as transformers does, but refuse to leave anything except a task head at random values."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        mismatched = [name for name, *_ in info["mismatched_keys"]]
        for name in sorted([*info["missing_keys"], *mismatched]):
            if not name.startswith(HEAD_PREFIXES):
                raise ValueError(f"The checkpoint has no fitting weights for {name}. Use `modeling_locality.convert`.")
        return (model, info) if output_loading_info else model

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        if self.image_processor is not None and is_main_process:
            self.image_processor.save_pretrained(save_directory)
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


class ClassificationModel(LocalityPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        self.classifier = nn.Linear(self.base_model.pooled_width, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        """Classify images. `labels` are (batch,) class ids or (batch, classes) soft targets, such as CutMix's."""
        outputs = self.base_model(pixel_values, return_dict=True, **kwargs)
        logits = self.classifier(outputs.pooler_output)
        loss = None
        if labels is not None:
            loss = classification_loss(logits, labels, self.config.problem_type)
            loss = share_of_step(loss, labels, num_items_in_batch)
        return ImageClassifierOutput(loss, logits, outputs.hidden_states, outputs.attentions)


class SegmentationModel(LocalityPreTrainedModel):
    _auto_class = "AutoModelForSemanticSegmentation"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        last = config.num_hidden_layers
        if HEADS[config.segmentation_head] is ProbeHead:
            self.head_stages = [last]
        elif len(config.out_indices) > 1:
            self.head_stages = config.out_indices
        else:
            self.head_stages = sorted({math.ceil(last * quarter / 4) for quarter in (1, 2, 3, 4)})
        widths = [self.base_model.stage_widths[stage] for stage in self.head_stages]
        self.segmentation_head = HEADS[config.segmentation_head](config, widths)
        self.segmentation_head.reads_normalized = config.segmentation_head != "mlp"
        self.post_init()
        # The segmentation pipeline overlooks registered classes, and calls any name outside this table unsupported.
        MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES[type(self).__name__] = type(self).__name__

    def pad(self, images: Tensor, value: int = 0) -> Tensor:
        """Pad the bottom and the right to whole patches, because the encoder would drop the rest."""
        stride = self.base_model.stride
        bottom, right = [(side + stride - 1) // stride * stride - side for side in images.shape[-2:]]
        return F.pad(images, (0, right, 0, bottom), value=value)

    def head_inputs(self, pixel_values: Tensor) -> list[Tensor]:
        """Return the (batch, width, rows, columns) maps that the head reads. `forward` takes them as `feature_maps`."""
        return self._head_inputs(self.pad(pixel_values), {})[0]

    def _head_inputs(self, padded: Tensor, kwargs: dict[str, Any]) -> tuple[list[Tensor], dict]:
        outputs, optional = self._encode(padded, self.head_stages, kwargs)
        normalize = self.segmentation_head.reads_normalized
        return self.base_model.feature_maps(outputs, padded.shape, self.head_stages, normalize), optional

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        loss_only: bool = False,
        feature_maps: Sequence[Tensor] | None = None,
        upsample_logits: bool = True,
        **kwargs: Any,
    ) -> SemanticSegmenterOutput:
        """Return (batch, classes, height, width) logits at the input's size. `labels` are masks of any size.

        `loss_only` leaves the logits out, to save memory. `feature_maps` replace the encoder's pass. Without
        `upsample_logits` there is no loss, and the logits stay at the head's resolution, over the padded input.
        """
        padded = self.pad(pixel_values)
        maps, optional = self._head_inputs(padded, kwargs) if feature_maps is None else (feature_maps, {})
        coarse = self.segmentation_head(maps, padded).contiguous()  # Channels-last would upsample slowly.

        def upsample(logits: Tensor) -> Tensor:
            return resize(logits, padded.shape[-2:])[..., : pixel_values.shape[-2], : pixel_values.shape[-1]]

        if labels is None or not upsample_logits:
            return SemanticSegmenterOutput(logits=upsample(coarse) if upsample_logits else coarse, **optional)
        ignore_index = self.config.semantic_loss_ignore_index
        if loss_only and Extensions.lean_segmentation_loss is not None:
            loss = Extensions.lean_segmentation_loss(coarse, upsample, labels, ignore_index)
        else:
            logits = upsample(coarse)
            loss = cross_entropy(resize(logits, labels.shape[-2:]), labels, ignore_index)
        loss = share_of_step(loss, labels, num_items_in_batch)
        return SemanticSegmenterOutput(loss=loss, logits=None if loss_only else logits, **optional)


class BackboneModel(BackboneMixin, LocalityPreTrainedModel):
    _auto_class = "AutoBackbone"

    def __init__(self, config: LocalityConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.encoder_class(config))
        self.num_features = self.base_model.stage_widths
        self.post_init()

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BackboneOutput:
        """Return the patches of the stages in `out_indices`, as (batch, width, rows, columns) feature maps."""
        outputs, optional = self._encode(pixel_values, self.out_indices, kwargs)
        maps = self.base_model.feature_maps(outputs, pixel_values.shape, self.out_indices, self.config.apply_layernorm)
        if not self.config.reshape_hidden_states:  # DPT expects exactly one class token, and then the patches.
            for index, stage in enumerate(self.out_indices):
                patches = maps[index].flatten(2).mT
                first = patches.mean(1, keepdim=True)
                if self.config.num_class_tokens:
                    tokens = outputs.hidden_states[stage]
                    first = (self.base_model.normalize(tokens) if self.config.apply_layernorm else tokens)[:, :1]
                maps[index] = torch.cat([first, patches], dim=1)
        return BackboneOutput(feature_maps=tuple(stage.contiguous() for stage in maps), **optional)
