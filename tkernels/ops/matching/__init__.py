"""Matching rows to columns by score."""
