"""What launchers run: the same as `longcarry doctor`."""

from longcarry.launch.cli import script

if __name__ == "__main__":
    script("doctor")
