from .locality_accumulator import LOCALITY_TITLES, LOWEST_HEAD_TITLES  # noqa: F401  # MOVED
from .review import SCORE_TITLES, titles_of  # noqa: F401  # MOVED
