"""Native code that is written in Python, and the tables through which it reads a plan."""
