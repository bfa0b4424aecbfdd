"""The same as `locality analyze`."""

import sys

from locality_command import main

if __name__ == "__main__":
    sys.exit(main(["analyze", *sys.argv[1:]]))
