"""The back end of `torch.compile`: runs what Dynamo has captured, inside PyTorch's autograd."""
