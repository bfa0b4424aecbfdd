"""Other libraries' private names, and a way to override their attributes for a while."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from huggingface_hub.utils import _http, get_session, httpx


def cpu_computes_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. torch's public checks also say yes where it is only emulated."""
    return torch.cpu._is_avx512_bf16_supported()


def hook_hub_requests(hook: Callable[[httpx.Request], None]) -> None:
    """Call `hook` before each request of the Hub's client from now on, also once it has replaced a failed session.

    The public `set_client_factory` would drop the user's own factory, and close the session under other threads.
    """
    if hook in get_session().event_hooks["request"]:
        return
    make_client = _http._GLOBAL_CLIENT_FACTORY

    def hooked(client: httpx.Client) -> httpx.Client:
        client.event_hooks["request"].append(hook)
        return client

    hooked(get_session())
    _http._GLOBAL_CLIENT_FACTORY = lambda: hooked(make_client())


def calling_objects() -> Iterator[object]:
    """Yield the `self` of each method on the call stack, innermost first.

    The Trainer gives neither a collator nor a callback a reference to itself, so this is how they can find it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute inside the `with` block, and restore it afterwards."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
