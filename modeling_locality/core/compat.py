"""Other libraries' private names. `tests/test_compat.py` fails when one of them changes."""

import torch


def cpu_computes_bfloat16() -> bool:
    """torch's public checks also say yes where bfloat16 is only emulated."""
    return torch.cpu._is_avx512_bf16_supported()
