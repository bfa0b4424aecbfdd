"""Exports one of our models to ONNX with a free batch size, height and width, and checks the exported graph."""

import ast
import math
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.errors import RunError, UserError
from ..models import as_pair
from .exported import open_session, output_names

TOLERANCE = 1e-3


def require_onnx() -> None:
    missing = [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]
    if missing:
        raise UserError(f"Exporting needs more packages. Install them with `pip install {' '.join(missing)}`.")


class _Outputs(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        outputs = self.model(pixel_values, output_attentions=False, output_hidden_states=False, return_dict=True)
        return [outputs[name] for name in output_names(self.model)]


def _random_pixels(model: PreTrainedModel, batch: int, rows: float, columns: float) -> Tensor:
    """Return an input of `rows` by `columns` patches. Fractions give sizes that the patch size does not divide."""
    stride = model.base_model.stride
    shape = (batch, model.config.num_channels, round(rows * stride), round(columns * stride))
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _attention_by_head(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Translate SDPA to standard operators, one head at a time, so that only one head's scores are in memory."""
    from onnxscript import opset18

    op: Any = opset18
    outputs = []
    for head in range(query.shape[1]):
        queries, keys, values = (op.Gather(each, [head], axis=1) for each in (query, key, value))
        scores = op.MatMul(op.Mul(queries, kwargs["scale"]), op.Transpose(keys, perm=[0, 1, 3, 2]))
        if attn_mask is not None:
            scores = op.Add(scores, op.Gather(attn_mask, [head % attn_mask.shape[1]], axis=1))
        outputs.append(op.MatMul(op.Softmax(scores, axis=-1), values))
    return op.Concat(*outputs, axis=1)


@torch.no_grad()
def write_onnx(model: PreTrainedModel, path: Path, has_close_calls: bool = False) -> float:
    """Write the graph, and return its largest difference from the model at sizes that it was not traced at.

    Each node's name starts with its module's, as in `vit.layers.0.mlp.fc1/node_linear_4`.
    If the weights take over 1,536 MB, torch writes them beside the graph, with `.data` added to its file name.
    A model that chooses among tokens `has_close_calls`. Rounding can tip one, so its graph may differ at one size.
    """
    wrapped = _Outputs(model).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            wrapped,
            (_random_pixels(model, 2, 5.5, 7.25),),
            input_names=["pixel_values"],
            output_names=output_names(model),
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            custom_translation_table={torch.ops.aten.scaled_dot_product_attention.default: _attention_by_head},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 2:  # The last scope is the operation, and the one before it the module.
            node.name = re.sub(r"^(model\.)+", "", f"{scopes[-2]}/{node.name}")
        node.metadata_props.clear()  # The metadata holds stack traces with the paths of the user's files.
    program.save(path)
    return _largest_difference(wrapped, path, excuses=int(has_close_calls))


def _largest_difference(wrapped: _Outputs, path: Path, excuses: int) -> float:
    session = open_session(path)
    model = wrapped.model
    own_grid = [min(side // model.base_model.stride, 40) for side in as_pair(model.config.image_size)]
    largest = 0.0
    for shape in ((1, *own_grid), (3, 3.4, 2.7), (1, 13.3, 9), (1, 1, 1)):
        pixel_values = _random_pixels(model, *shape)
        expected = torch.cat([output.flatten(1) for output in wrapped(pixel_values)], dim=1)
        outputs = session.run(None, {"pixel_values": pixel_values.numpy()})
        actual = torch.cat([torch.from_numpy(output).flatten(1) for output in outputs], dim=1)
        difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else math.inf
        if difference <= TOLERANCE * max(1.0, float(expected.abs().max()) / 10):
            largest = max(largest, difference)
        elif excuses and math.isfinite(difference):
            excuses -= 1
        else:
            size = "x".join(map(str, pixel_values.shape[2:]))
            raise RunError(f"At {size}, the ONNX graph differs from the model by {difference:.2g}. Nothing was kept.")
    return largest
