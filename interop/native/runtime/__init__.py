"""What an exported file has in place of Python. It is all translated to native code."""
