"""transformers' private names. `tests/test_compat.py` fails when one of them changes."""

from contextlib import AbstractContextManager

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from ..core.compat import replaced


def using_attention(config: PreTrainedConfig, name: str) -> AbstractContextManager[None]:
    """Switch a model's attention function for a while.

    `set_attn_implementation` searches the model's source file on every call, only warns when it declines, and has no
    public getter to restore the earlier function from.
    """
    return replaced(config, "_attn_implementation", name)


def optional_file(location: str, name: str) -> str | None:
    """Return the path of a file of a folder or repository, or None. The public form raises the same for any failure."""
    return cached_file(location, name, _raise_exceptions_for_missing_entries=False)
