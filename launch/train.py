"""What launchers run: the same as `longcarry train`."""

import sys

from longcarry.launch.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
