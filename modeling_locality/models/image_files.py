from ..extensions.image_files import *  # noqa: F403  # MOVED
