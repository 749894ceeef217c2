"""Converters of the ops that shape and index."""
