"""The same as `vitprune run`: prune a vision transformer and verify the result."""

import sys

from vitprune.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
