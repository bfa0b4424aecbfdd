"""Times `locality --help` against importing transformers' `ViTModel`."""

import subprocess
import sys
from functools import partial

from .measure import interleave, print_hardware, ratio


def main() -> None:
    print_hardware()
    commands = {"help": ["-m", "modeling_locality", "--help"], "import": ["-c", "from transformers import ViTModel"]}
    run = partial(subprocess.run, check=True, capture_output=True)
    times = interleave({name: partial(run, [sys.executable, *words]) for name, words in commands.items()}, rounds=5)
    print(f"locality --help / importing ViTModel = {ratio(times, 'help', 'import')}")


if __name__ == "__main__":
    main()
