"""Layers, all built of ops."""
