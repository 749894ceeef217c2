"""Classification and regression: their losses, their scores and their predictions."""
