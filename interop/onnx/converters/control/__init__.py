"""Converters of control flow."""
