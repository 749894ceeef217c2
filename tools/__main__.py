"""`python -m opgraph.tools` is the `opgraph` command."""

from .main import main

main(prog_name="opgraph")
