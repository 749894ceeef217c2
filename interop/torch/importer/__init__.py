"""`og.from_torch`: capturing a module with `torch.export`, and making a program of that."""
