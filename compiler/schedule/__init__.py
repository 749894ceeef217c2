"""From stages to kernels: what gets memory, in which layout, and which loops are fused."""
