"""The back end for NVIDIA GPUs: CUDA C from the loop IR, cuBLAS for products, run through CuPy."""
