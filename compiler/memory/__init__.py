"""Trading time for memory, by running kernels a second time."""
