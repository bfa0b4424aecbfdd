"""Mixed precision for one process with several GPUs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

Autocast = Callable[[], AbstractContextManager]


class AutocastDataParallel(nn.DataParallel):
    """Runs each replica under `autocast`.

    The Trainer leaves a `DataParallel` model in float32. Autocast around it is not enough, as torch's threads inherit
    that it is on but not its type, and would compute in float16.
    """

    def __init__(self, module: nn.Module, autocast: Autocast) -> None:
        super().__init__(module)
        self.autocast = autocast

    def _under_autocast(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return function(*args, **kwargs)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._under_autocast(super().forward, *inputs, **kwargs)

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        wrapped: list[Any] = [partial(self._under_autocast, replica) for replica in replicas]
        return super().parallel_apply(wrapped, inputs, kwargs)
