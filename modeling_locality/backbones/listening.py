"""Showing a model's attention calls to a listener, through transformers' interface or on their way to SDPA."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedConfig

from .backbone import Listener
from .compat import using_attention

_BACKEND = "locality_observer"
_listener: ContextVar[Listener | None] = ContextVar(_BACKEND, default=None)


def _observed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    listener = _listener.get()
    if listener is not None:
        listener(query, key, attention_mask, kwargs.get("scaling"))
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(_BACKEND, _observed_attention)


@contextmanager
def listening_to_interface(config: PreTrainedConfig, listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        with using_attention(config, _BACKEND):
            yield
    finally:
        _listener.reset(token)


class ListeningToSdpa(TorchFunctionMode):
    """For models that have no attention interface, such as timm's."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self.listener(args[0], args[1], mask, kwargs.get("scale"))
        return func(*args, **kwargs)
