"""The settings of `locality evaluate`."""

from dataclasses import dataclass

from pydantic import PositiveInt

from ...core.options import Options, Size


@dataclass(kw_only=True, frozen=True)
class EvaluationOptions(Options):
    """How `evaluate` runs a model. Some options apply to one protocol only.

    Attributes:
        batch_size: Images per forward pass, where they have one size.
        device: By default the accelerator, if there is one.
        bf16: Run the model under bfloat16 autocast.
        input_size: Feed photos at this shorter side, or height and width.
        tile_size: Segment in tiles of this size, even where a photo could be seen whole.
        average_flips: For a segmenter, average each photo's logits with its mirror image's.
        merge_tokens: For a segmenter, merge this share of the patch tokens in the later blocks, to save time.
        memory_size: For hummingbird, the most training patches to store.
        final_norm: For hummingbird, apply the final LayerNorm. It is always applied if any model has a readout.
        annotations: For lost, the COCO-format file of boxes. By default the one JSON file in the data's folder.
        layer: For lost, the block whose keys are used, from 0. By default the best of the last four.
        offset: For lost, the constant added to the similarities. By default the best in [-1, 0].
    """

    batch_size: PositiveInt = 32
    device: str | None = None
    bf16: bool = False
    input_size: Size | None = None
    tile_size: Size | None = None
    average_flips: bool = False
    merge_tokens: float = 0.0
    memory_size: PositiveInt = 100_000
    final_norm: bool = False
    annotations: str | None = None
    layer: int | None = None
    offset: float | None = None
