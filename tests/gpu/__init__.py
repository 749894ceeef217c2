"""Tests of the CUDA back end. They run on the emulator, or with OPGRAPH_TEST_GPU=1 on GPU 0."""
