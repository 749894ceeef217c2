"""CUDA C for the loop IR."""
