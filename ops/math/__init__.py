"""Elementwise math."""
