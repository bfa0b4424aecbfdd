"""The `evaluate` command that compares a converted model with its source."""

import shlex

from ..core.errors import UserError
from ..core.locations import shell_word
from ..core.storage import Json
from ..data.options import DataOptions
from ..data.sources.finding import find_source
from .cures import Cures


def _protocol(cures: Cures) -> str | None:
    """Return what the cures' data can be scored with, if it has labels."""
    if cures.settings.readout:
        return "hummingbird"
    if not cures.reading:
        return None
    try:
        found = find_source(DataOptions(**cures.reading))
    except UserError:  # its photos served, whatever is wrong with its labels
        return None
    if found.has_masks:
        return "hummingbird"
    return "knn" if len(found.class_names or ()) > 1 else None


def proof_command(source: str, folder: str, cures: Cures) -> str:
    protocol = _protocol(cures)
    flags: Json = dict(cures.reading) if protocol else {"data": "my-masks/"}
    flags.pop("max_train_samples", None)  # it limited the cure, and need not limit the score
    if protocol == "hummingbird":
        flags |= cures.masks
    if cures.settings.input_size is not None:
        flags["input_size"] = cures.settings.input_size
    words = ["locality evaluate", shell_word(source), shell_word(folder), "--protocol", protocol or "hummingbird"]
    for name, value in flags.items():
        quote = shell_word if name == "data" else shlex.quote
        values = value if isinstance(value, list | tuple) else [value]
        words += [f"--{name}", *(quote(str(each)) for each in values)]
    return " ".join(words)
