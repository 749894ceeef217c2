"""Reductions, sorting and collectives."""
