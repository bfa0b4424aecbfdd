"""Other libraries' private names, and a way to override their attributes for a while.

`tests/test_compat.py` fails when one of the private names changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def cpu_computes_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. torch's public checks also say yes where it is only emulated."""
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute inside the `with` block, and restore it afterwards."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
