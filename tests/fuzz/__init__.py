"""Random programs, run compiled and uncompiled. For a range of seeds, from the folder tests/:

python -m fuzz 0 500
"""
