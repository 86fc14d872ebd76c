"""Attention over a graph's edges: scores, their softmax and the weighted sum, in one pass."""
