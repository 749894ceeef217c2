"""Derivatives, as more ops of the program: reverse mode, forward mode, and the calls for them."""
