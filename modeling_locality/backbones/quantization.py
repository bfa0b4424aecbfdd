"""Quantises an exported graph's linear layers to int8, apart from those that carry high-norm tokens.

onnxruntime rounds a layer's whole input to 256 levels between its extremes. A few huge activations stretch that range,
and leave the ordinary tokens with a handful of levels. Such layers are found by rounding their inputs on sample photos.
"""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..core.compat import replaced
from ..core.devices import evaluating
from ..core.files import ONNX_FILE, ONNX_WEIGHTS_FILE

MAX_ERROR = 0.1  # A layer stays in float if rounding its input moves a typical token's output by over this share.


def rounding_errors(model: PreTrainedModel, pixel_values: Tensor) -> dict[str, float]:
    """Return, for each linear layer by name, the relative error that an 8-bit input gives its median token."""
    errors: dict[str, float] = {}

    def measure(name: str, layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        [tokens] = inputs
        step = (tokens.max().clamp_min(0) - tokens.min().clamp_max(0)).clamp_min(1e-12) / 255
        change = F.linear((tokens / step).round() * step - tokens, layer.weight)
        error = float((change.norm(dim=-1) / output.norm(dim=-1).clamp_min(1e-12)).median())
        errors[name] = max(error, errors.get(name, 0.0))

    with evaluating(model), ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(partial(measure, name)))
        for image in pixel_values.split(1):
            model(image)
    return errors


def write_int8(model: PreTrainedModel, pixel_values: Tensor, float_folder: Path, int8_folder: Path) -> list[str]:
    """Quantise the model's graph from one folder into the other, and return the layers that stay in float."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    errors = rounding_errors(model, pixel_values)
    int8_layers = {name for name, error in errors.items() if error <= MAX_ERROR}

    def nodes_in(folder: Path) -> Any:
        return onnx.load(folder / ONNX_FILE, load_external_data=False).graph.node

    excluded = [node.name for node in nodes_in(float_folder) if node.name.partition("/")[0] not in int8_layers]
    excluded += [f"{name}_MatMul" for name in excluded]  # the quantiser first gives each Gemm this name
    # The quantiser logs advice to the root logger, which would then get a handler that repeats all our messages.
    with replaced(logging.root, "handlers", [logging.NullHandler()]):
        quantize_dynamic(
            float_folder / ONNX_FILE,
            int8_folder / ONNX_FILE,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=excluded,
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow.
            use_external_data_format=(float_folder / ONNX_WEIGHTS_FILE).exists(),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    rounded = {node.name.partition("/")[0] for node in nodes_in(int8_folder) if node.op_type == "MatMulInteger"}
    return [name for name in errors if name not in rounded]
