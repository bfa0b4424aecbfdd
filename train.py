"""The same as `locality train`."""

import sys

from modeling_locality.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
