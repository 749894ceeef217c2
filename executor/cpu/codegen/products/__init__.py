"""The kernels of matrix products and convolutions."""
