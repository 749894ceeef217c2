"""Passes that a user asks for, and that give a new program."""
