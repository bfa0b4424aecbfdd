"""The interface of a family of vision transformers. A new family is one file and one line in `registry.py`."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..core.errors import UserError
from ..core.storage import Json
from ..models import LocalityImageProcessor
from .backbone import Backbone
from .reading import stored_processor
from .spec import ModelSpec


class Family:
    """How a family's checkpoints load, where its blocks and prefix tokens are, and how its tensors map to ours."""

    name: str  # for messages
    gains_from_readout = False  # whether a pretrained model of it did, in docs/convert.md

    def converts(self, model: nn.Module) -> bool:
        """Say whether `convert` takes this kind of model. It may still find a variation that ours lacks."""
        return type(self).spec is not Family.spec

    def load(self, location: str, config: Json) -> nn.Module | None:
        """Load a folder or Hub repository whose `config.json` holds `config`. Return None if it is another family's."""
        return None

    def owns(self, model: nn.Module) -> bool:
        """Say whether `model` is of this family. It may be a bare encoder, have a task head or have a text tower."""
        return False

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor | None:
        """Return the preprocessing that comes with `model`, if any. `location` is empty for a model made in memory."""
        return stored_processor(location)

    def backbone(self, model: nn.Module) -> Backbone:
        """Describe the encoder, so that it can be observed."""
        raise UserError(f"Cannot observe a {self.name} model.")

    def spec(self, model: nn.Module) -> ModelSpec:
        """Express `model` in our config fields and tensor names."""
        raise UserError(f"Cannot convert a {self.name} model. `analyze` takes it.")

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        """Return the tokens after the final LayerNorm, which a converted copy must reproduce."""
        raise NotImplementedError

    def pooled_outputs(self, model: nn.Module, pixel_values: Tensor) -> Mapping[str, Tensor]:
        """Return an encoder's vectors for whole images, by their names in a converted copy's output."""
        return {"pooler_output": self.backbone(model).pooled(pixel_values)}

    def logits(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        """Return a classifier's logits, which a converted copy must reproduce too."""
        outputs = model(pixel_values)
        return outputs if isinstance(outputs, Tensor) else outputs[0]

    def check_size(self, config: PreTrainedConfig) -> int | Sequence[int] | None:
        """Return the image size for that check, given the copy's config. None takes the processor's."""
        return config.image_size
