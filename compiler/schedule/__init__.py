"""Turns stages into the loop IR: what is stored, in which layout, and which loops are fused.

1. `inlining` decides which stages get a buffer. The others become part of their readers' formulas.
2. `buffering` gives each stored stage a layout and a *nest*: loops around a single store. `nests`,
   `products` and `transposes` shape those loops, and add copies where a layout is a poor fit.
3. `setup` sets aside the work that depends only on fixed weights, to be done once.
4. `fusion` puts the nests in order and merges them into kernels, by the rules in `groups`.

`boundaries` says afterwards why two kernels were left apart.
"""
