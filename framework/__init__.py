"""Programs, their parts, and what can be done with them without knowing any one operator."""
