"""From the arguments of `--feed` to the numbers that a program is fed."""
