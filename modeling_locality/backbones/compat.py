"""The private names of transformers that this subpackage uses. `tests/test_compat.py` fails if one changes."""

from contextlib import AbstractContextManager

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from ..core.compat import replaced


def using_attention(config: PreTrainedConfig, name: str) -> AbstractContextManager[None]:
    """Switch a model's attention implementation inside a `with` block.

    The public `set_attn_implementation` searches the model's source file on every call, only warns when it declines,
    and has no getter from which to restore the earlier value.
    """
    return replaced(config, "_attn_implementation", name)


def optional_file(location: str, name: str) -> str | None:
    """Return a model file's path, or None if it is absent. The public call raises one error for every failure."""
    return cached_file(location, name, _raise_exceptions_for_missing_entries=False)
