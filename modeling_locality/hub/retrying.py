"""Surviving the Hub's rate limits and outages. Its client retries uploads, but not commits or new repositories."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAX_RETRIES = 8
MAX_WAIT_SECONDS = 3600  # in all; the Hub counts commits by the hour


def _wait_given(error: HfHubHTTPError) -> int | None:
    headers = error.response.headers
    if headers.get("Retry-After", "").isdecimal():
        return int(headers["Retry-After"])
    limit = parse_ratelimit_headers(headers)  # it comes with every answer, and matters only once it is used up
    return limit.reset_in_seconds if limit and error.response.status_code == 429 else None


def retried(request: Callable[[], T], patience: float = MAX_WAIT_SECONDS) -> T:
    """Repeat `request` after a 429 or a 5xx, waiting as the Hub says and at most `patience` seconds in all."""
    attempts = itertools.count()
    while True:
        try:
            return request()
        except HfHubHTTPError as error:
            attempt, status, given = next(attempts), error.response.status_code, _wait_given(error)
            wait = 2**attempt if given is None else given
            patience -= wait
            if not (status == 429 or status >= 500) or attempt == MAX_RETRIES or patience < 0:
                raise
            logger.warning(f"The Hub answered {status}. Trying again in {wait} s.")
            time.sleep(wait)
