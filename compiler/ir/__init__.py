"""The loop IR, and the stages that a graph is lowered to on the way there."""
