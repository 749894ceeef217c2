"""Models from other frameworks, and for them."""
