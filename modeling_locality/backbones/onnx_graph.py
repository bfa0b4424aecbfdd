"""One of our models as an ONNX graph with free batch, height and width, and the check that it is the same model."""

import math
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.errors import RunError, UserError
from ..models.configuration_base import as_pair

TOLERANCE = 1e-3
_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_MAX_BYTES_IN_ONE_FILE = 2**31 - 2**26


def require_onnx() -> None:
    missing = [name for name in _PACKAGES if find_spec(name) is None]
    if missing:
        raise UserError(f"Exporting needs more packages. Install them with `pip install {' '.join(missing)}`.")


def output_name(model: PreTrainedModel) -> str:
    return "last_hidden_state" if model.base_model is model else "logits"


class _OneOutput(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        options = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
        return self.model(pixel_values, **options)[output_name(self.model)]


def _pixels(model: PreTrainedModel, batch: int, rows: float, columns: float) -> Tensor:
    stride = model.base_model.stride
    shape = (batch, model.config.num_channels, round(rows * stride), round(columns * stride))
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def write_onnx(model: PreTrainedModel, path: Path) -> float:
    """Write the graph, and return its largest difference from the model at sizes that it was not traced at."""
    wrapped = _OneOutput(model).eval()
    free = {0: "batch", 2: "height", 3: "width"}
    is_large = sum(tensor.nbytes for tensor in model.state_dict().values()) > _MAX_BYTES_IN_ONE_FILE
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            wrapped,
            (_pixels(model, 2, 5.5, 7.25),),
            path,
            input_names=["pixel_values"],
            output_names=[output_name(model)],
            dynamic_shapes=(free,),
            external_data=is_large,
            verbose=False,
        )
    return _largest_difference(wrapped, path)


def _largest_difference(wrapped: _OneOutput, path: Path) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    model, largest = wrapped.model, 0.0
    rows, columns = (min(side // model.base_model.stride, 40) for side in as_pair(model.config.image_size))
    for shape in ((1, rows, columns), (3, 3.4, 2.7), (1, 13.3, 9), (1, 1, 1)):
        pixel_values = _pixels(model, *shape)
        with torch.no_grad():
            expected = wrapped(pixel_values)
        actual = torch.from_numpy(session.run(None, {"pixel_values": pixel_values.numpy()})[0])
        difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else math.inf
        if not difference <= TOLERANCE * max(1.0, float(expected.abs().max()) / 10):
            size = "x".join(map(str, pixel_values.shape[2:]))
            raise RunError(f"At {size}, the ONNX graph differs from the model by {difference:.2g}. Nothing was kept.")
        largest = max(largest, difference)
    return largest
