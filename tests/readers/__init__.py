"""Feeds our readers good files with seeded damage. Each must load, or be refused by name.

From `tests/`, `python -m readers START STOP [READER ...]` tries a range of seeds.
"""
