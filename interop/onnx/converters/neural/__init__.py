"""Converters of layers."""
