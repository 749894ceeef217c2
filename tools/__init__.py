"""The `opgraph` command."""
