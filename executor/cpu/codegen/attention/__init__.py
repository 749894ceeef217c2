"""Emits attention and its adjoints, which hold only a tile of the scores at a time.

A chunk takes a block of queries through the keys, one block of those after another. Each block of
keys is packed once, and then meets the queries strip by strip. A strip computes only the keys
between the first and the last that one of its queries may see.

The softmax is *online*: each row keeps the peak of its scores so far, and the total of their
exponentials. When the peak rises, the total and the row's sum of values shrink to match. The
adjoints get each row's final peak and total, and compute its weights again from those.
"""
