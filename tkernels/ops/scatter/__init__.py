"""Reductions of rows into slots chosen by an index."""
