from ..extensions.image_modes import *  # noqa: F403  # MOVED
