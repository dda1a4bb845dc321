"""What launchers run: the same as `longcarry train`."""

from longcarry.launch.cli import script

if __name__ == "__main__":
    script("train")
