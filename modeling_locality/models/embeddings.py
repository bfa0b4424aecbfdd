"""From pixels to tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_locality_vit import LocalityViTConfig

Grid = tuple[int, int]


def _antialiased_bicubic(old: int, new: int, like: Tensor) -> Tensor:
    """The (new, old) weights of that resizing: Keys' kernel with a = -0.5, widened when it shrinks."""
    sources, targets = (torch.arange(side, dtype=like.dtype, device=like.device) + 0.5 for side in (old, new))
    scale = old / torch.ones_like(targets).sum()
    distance = (sources - targets[:, None] * scale).abs() / scale.clamp_min(1)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, far) * (distance < 2)
    return weights / weights.sum(1, keepdim=True)


def resize_position_table(table: Tensor, old: Grid, new: Grid, antialias: bool) -> Tensor:
    """Resize the patch rows of a (1, prefix + patches, width) table bicubically. Prefix rows stay as they are."""
    is_exporting = torch.compiler.is_exporting()  # the graph must serve every grid
    if not is_exporting and old == new:
        return table
    num_prefix = table.shape[1] - old[0] * old[1]
    patches = table[:, num_prefix:].unflatten(1, old).permute(0, 3, 1, 2)
    patches = patches.to(torch.promote_types(table.dtype, torch.float32))
    if is_exporting and antialias:  # ONNX's own antialiased Resize gives other values
        rows, columns = (_antialiased_bicubic(*sides, patches) for sides in zip(old, new, strict=True))
        patches = rows @ patches @ columns.T
    else:
        patches = F.interpolate(patches, size=new, mode="bicubic", align_corners=False, antialias=antialias)
    return torch.cat([table[:, :num_prefix], patches.flatten(2).transpose(1, 2).to(table.dtype)], dim=1)


class LocalityViTEmbeddings(nn.Module):
    """(batch, channels, height, width) -> (batch, tokens, width) ordered CLS, registers, patches; and the grid."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__()
        self.config = config
        width, num_registers = config.hidden_size, config.num_register_tokens
        self.projection = nn.Conv2d(config.num_channels, width, config.patch_size, stride=config.patch_size)
        self.cls_token = nn.Parameter(torch.empty(1, config.num_class_tokens, width)) if config.use_cls_token else None
        self.register_tokens = nn.Parameter(torch.empty(1, num_registers, width)) if num_registers else None
        self.position_embeddings = None
        if config.position_embedding_type == "learned":
            num_prefix_rows = config.num_class_rows + (num_registers if config.register_position_embeddings else 0)
            rows, columns = config.grid
            self.position_embeddings = nn.Parameter(torch.empty(1, num_prefix_rows + rows * columns, width))
        self.layernorm = nn.LayerNorm(width, eps=config.layer_norm_eps) if config.use_pre_layernorm else nn.Identity()
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Grid]:
        config = self.config
        shape = pixel_values.shape
        if len(shape) != 4 or shape[1] != config.num_channels or min(shape[2:]) < config.patch_size:
            raise ValueError(
                f"`pixel_values` must be (batch, {config.num_channels}, height, width) with both sides at least "
                f"{config.patch_size}; got {tuple(shape)}."
            )
        patches = self.projection(pixel_values.to(self.projection.weight.dtype))
        grid = (patches.shape[2], patches.shape[3])
        patches = patches.flatten(2).transpose(1, 2)

        learned: list[Tensor] = [tokens for tokens in (self.cls_token, self.register_tokens) if tokens is not None]
        prefix = torch.cat(learned, dim=1) if learned else None
        if self.position_embeddings is not None:
            table = resize_position_table(self.position_embeddings, config.grid, grid, config.interpolate_antialias)
            num_rows = table.shape[1] - patches.shape[1]
            skipped = config.num_jumbo_tokens  # they have no rows, and nor may the registers
            if prefix is not None:
                prefix = prefix + F.pad(table[:, :num_rows], (0, 0, skipped, prefix.shape[1] - skipped - num_rows))
            patches = patches + table[:, num_rows:]
        tokens = patches if prefix is None else torch.cat([prefix.expand(shape[0], -1, -1), patches], dim=1)
        return self.dropout(self.layernorm(tokens)), grid
