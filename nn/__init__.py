"""Layers, initializers and optimizers."""
