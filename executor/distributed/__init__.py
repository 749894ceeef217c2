"""Running one program on several ranks."""
