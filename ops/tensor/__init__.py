"""Making, shaping and indexing tensors."""
