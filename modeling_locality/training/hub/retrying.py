"""Turns every failure of the Hub's client into one of our errors, and retries the requests that it does not retry."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import TypeVar

from huggingface_hub.errors import BadRequestError, HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ...core.compat import hook_hub_requests
from ...core.errors import RunError, UserError

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAX_RETRIES = 8
MAX_WAIT_SECONDS = 3600  # over all retries; the Hub limits commits per hour
STALL_SECONDS = 90  # the Hub itself gives up on a commit after 60


def _give_timeout(request: httpx.Request) -> None:
    """Make a request fail when no data moves for a while. The client would wait for ever."""
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or STALL_SECONDS for phase, seconds in timeouts.items()}


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    """Enclose only calls of the Hub's client. It raises many kinds of exception, so all kinds are caught."""
    hook_hub_requests(_give_timeout)
    try:
        yield
    except Exception as error:
        reason = " ".join(f"{error} {error.__cause__ or ''}".split()) or type(error).__name__
        if type(error) is ValueError and isinstance(error.__context__, BadRequestError):
            raise UserError(f"The Hub refused the model card: {' '.join(str(error).split())}") from error
        raise RunError(
            f"Could not push to {repo_id}: {reason}\nCheck the connection and `hf auth login`. The local files are "
            "untouched, and `locality push` sends a finished run."
        ) from error


def _seconds_to_wait(error: BaseException | None, attempt: int) -> int | None:
    """Return how long to wait after `error`, or None if another attempt would fail too."""
    if isinstance(error, httpx.TransportError | json.JSONDecodeError):  # the latter is a gateway's HTML error page
        return None if isinstance(error, httpx.ConnectError) else 2**attempt
    if not isinstance(error, HfHubHTTPError):
        return None
    response = error.response
    if response.status_code != 429 and response.status_code < 500:
        return None
    if response.headers.get("Retry-After", "").isdecimal():
        return int(response.headers["Retry-After"])
    limit = parse_ratelimit_headers(response.headers)  # every answer has these headers, but only a 429 is due to them
    return limit.reset_in_seconds if limit and response.status_code == 429 else 2**attempt


def retried(request: Callable[[], T], patience: float) -> T:
    """Repeat `request` after a 429, a 5xx or a broken connection, for at most `patience` seconds."""
    deadline = monotonic() + patience
    for attempt in range(MAX_RETRIES):
        try:
            return request()
        except RunError as error:
            wait = _seconds_to_wait(error.__cause__, attempt)
            if wait is None or monotonic() + wait > deadline:
                raise
            logger.warning(f"{str(error).splitlines()[0]}\nTrying again in {wait} s.")
            sleep(wait)
    return request()
