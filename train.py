"""The same as `locality train`."""

import sys

from locality_command import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
