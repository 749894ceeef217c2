"""The driver, device memory, and CUDA graphs."""
