"""Turns every failure of the Hub's client into one of our errors, and retries those that may pass."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub.errors import BadRequestError, HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ...core.errors import RunError, UserError

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAX_RETRIES = 8
MAX_WAIT_SECONDS = 3600  # over all retries; the Hub limits commits per hour
# Xet uploads raise the first two. The client raises the last when a gateway answers with an HTML error page.
_INTERRUPTIONS = (ConnectionError, TimeoutError, httpx.TransportError, json.JSONDecodeError)


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    """Enclose only calls of the Hub's client. It raises many kinds of exception, so all kinds are caught."""
    try:
        yield
    except Exception as error:
        reason = " ".join(f"{error} {error.__cause__ or ''}".split()) or type(error).__name__
        if type(error) is ValueError and isinstance(error.__cause__, BadRequestError):
            raise UserError(f"The Hub refused the model card: {' '.join(str(error).split())}") from error
        raise RunError(
            f"Could not push to {repo_id}: {reason}\nCheck the connection and `hf auth login`. The local files are "
            "untouched, and `locality push` sends a finished run."
        ) from error


def _seconds_to_wait(error: BaseException | None, attempt: int) -> int | None:
    """Return how long to wait after `error`, or None if another attempt would fail too."""
    if error is None or isinstance(error, OfflineModeIsEnabled | httpx.ConnectError):
        return None
    if isinstance(error, _INTERRUPTIONS):
        return 2**attempt
    if not isinstance(error, HfHubHTTPError):
        return _seconds_to_wait(error.__cause__, attempt)  # the client wraps a failed LFS upload in a RuntimeError
    response = error.response
    if response.status_code != 429 and response.status_code < 500:
        return None
    if response.headers.get("Retry-After", "").isdecimal():
        return int(response.headers["Retry-After"])
    limit = parse_ratelimit_headers(response.headers)  # every answer has these headers, but only a 429 is due to them
    return limit.reset_in_seconds if limit and response.status_code == 429 else 2**attempt


def retried(request: Callable[[], T], patience: float) -> T:
    """Repeat `request` after a 429, a 5xx or a broken connection, waiting at most `patience` seconds in all."""
    for attempt in range(MAX_RETRIES):
        try:
            return request()
        except RunError as error:
            wait = _seconds_to_wait(error, attempt)
            if wait is None or wait > patience:
                raise
            logger.warning(f"{str(error).splitlines()[0]}\nTrying again in {wait} s.")
            patience -= wait
            time.sleep(wait)
    return request()
