"""Spreading a graph along one axis of a mesh."""
