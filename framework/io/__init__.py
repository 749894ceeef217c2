"""Programs as files, as text and as pictures."""
