"""The Trainer and its callbacks."""
