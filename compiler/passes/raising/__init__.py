"""Raising: replaces attention, norms and GELU that arrive in pieces by the one op.

That is the reverse of a decomposition. It runs before kernel selection, so that a claim or a user's
kernel gets these ops from an ONNX file or from hand-written code too. `patterns` and `attention`
say what to look for, and `replacing` changes the graph.
"""
