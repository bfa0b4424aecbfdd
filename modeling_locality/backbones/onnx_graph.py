"""Exports one of our models to ONNX with a free batch size, height and width, and checks the exported graph."""

import math
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.errors import RunError, UserError
from ..models import as_pair

TOLERANCE = 1e-3


def require_onnx() -> None:
    missing = [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]
    if missing:
        raise UserError(f"Exporting needs more packages. Install them with `pip install {' '.join(missing)}`.")


def output_name(model: PreTrainedModel) -> str:
    return "last_hidden_state" if model.base_model is model else "logits"


class _OneOutput(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        outputs = self.model(pixel_values, output_attentions=False, output_hidden_states=False, return_dict=True)
        return outputs[output_name(self.model)]


def _random_pixels(model: PreTrainedModel, batch: int, rows: float, columns: float) -> Tensor:
    """Return an input of `rows` by `columns` patches. Fractions give sizes that the patch size does not divide."""
    stride = model.base_model.stride
    shape = (batch, model.config.num_channels, round(rows * stride), round(columns * stride))
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def write_onnx(model: PreTrainedModel, path: Path) -> float:
    """Write the graph, and return its largest difference from the model at sizes that it was not traced at.

    If the weights take over 1,536 MB, torch writes them beside the graph, with `.data` added to its file name.
    """
    wrapped = _OneOutput(model).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            wrapped,
            (_random_pixels(model, 2, 5.5, 7.25),),
            input_names=["pixel_values"],
            output_names=[output_name(model)],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # The metadata holds stack traces with the paths of the user's files.
    program.save(path)
    return _largest_difference(wrapped, path)


def _largest_difference(wrapped: _OneOutput, path: Path) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    model = wrapped.model
    own_grid = [min(side // model.base_model.stride, 40) for side in as_pair(model.config.image_size)]
    largest = 0.0
    for shape in ((1, *own_grid), (3, 3.4, 2.7), (1, 13.3, 9), (1, 1, 1)):
        pixel_values = _random_pixels(model, *shape)
        expected = wrapped(pixel_values)
        actual = torch.from_numpy(session.run(None, {"pixel_values": pixel_values.numpy()})[0])
        difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else math.inf
        if not difference <= TOLERANCE * max(1.0, float(expected.abs().max()) / 10):
            size = "x".join(map(str, pixel_values.shape[2:]))
            raise RunError(f"At {size}, the ONNX graph differs from the model by {difference:.2g}. Nothing was kept.")
        largest = max(largest, difference)
    return largest
