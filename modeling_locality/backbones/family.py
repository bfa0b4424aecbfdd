"""The interface of a family of vision transformers. A new family is one file and one line in `registry.py`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..core.errors import UserError
from ..models import LocalityImageProcessor
from .backbone import Backbone
from .reading import stored_processor
from .spec import ModelSpec


class Family:
    """Knows how a family's checkpoints load, where its blocks are, and how its tensors map to ours.

    Attributes:
        name: The family's name in messages.
        gains_from_readout: Whether a pretrained model of this family gained from a readout in docs/convert.md.
        checks_at_config_size: Whether a conversion is checked at the config's image size, and not the processor's.
    """

    name: str
    gains_from_readout = False
    checks_at_config_size = True

    def converts(self, model: nn.Module) -> bool:
        """Return whether `convert` takes this kind of model. It may still find a variation that our model lacks."""
        return type(self).spec is not Family.spec

    def load(self, location: str, config: Mapping[str, Any]) -> nn.Module | None:
        """Load a folder or Hub repository whose `config.json` holds `config`. Return None if it is another family's."""
        return None

    def owns(self, model: nn.Module) -> bool:
        """Return whether `model` is of this family. It may be a bare encoder, or have a task head or a text tower."""
        return False

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor | None:
        """Return the preprocessing that comes with `model`, if any. `location` is empty for a model made in memory."""
        return stored_processor(location)

    def backbone(self, model: nn.Module) -> Backbone:
        """Describe the model's encoder, so that hooks can be attached to it."""
        raise UserError(f"Cannot analyse a {self.name} model.")

    def spec(self, model: nn.Module) -> ModelSpec:
        """Express `model` in our config fields and tensor names."""
        raise UserError(f"Cannot convert a {self.name} model. `analyze` takes it.")

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        """Return the tokens after the final LayerNorm, which a converted copy must reproduce."""
        raise NotImplementedError

    def pooled_outputs(self, model: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
        """Return an encoder's per-image vectors, under the names that they have in a converted copy's output."""
        return {"pooler_output": self.backbone(model).pooled(pixel_values)}
