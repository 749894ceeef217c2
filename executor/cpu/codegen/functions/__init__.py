"""Scalar functions written out in simpler ones, so that they run on vectors.

They are within a few units in the last place, and exact about NaN, the infinities and the zeros.
Each brings its argument into a short range, on which a polynomial does the rest. `expansions` lists
them. Any other function is a call into the C library, lane by lane.
"""
