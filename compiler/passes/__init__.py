"""Passes from graph to graph. `pipeline.py` lists them in order."""
