"""Raising: finds attention, norms and GELU that arrive in pieces, and puts the one op in their place.

That is the reverse of a decomposition. It runs before kernel selection, so that a claim or a user's
kernel gets these ops from an ONNX file or from hand-written code too. `patterns` and `attention`
say what to look for, and `replacing` changes the graph.
"""
