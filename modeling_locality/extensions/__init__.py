"""What the package adds to the code that checkpoints carry: fast paths, mimetic initialisation and image reading."""

from ..models.locality_base import Extensions
from ..transforms.image_files import read_image
from .attention import fast_attention
from .config_checks import check_config
from .mimetic import initialize_mimetic
from .segmentation import lean_segmentation_loss


def install() -> None:
    """Fill in `Extensions`, through which the models, their configs and the image processor call this subpackage."""
    Extensions.check_config = check_config
    Extensions.fast_attention = fast_attention
    Extensions.initialize_mimetic = initialize_mimetic
    Extensions.lean_segmentation_loss = lean_segmentation_loss
    Extensions.read_image = read_image
