from . import *  # noqa: F403  # MOVED
