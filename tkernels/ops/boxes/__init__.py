"""Overlap between axis-aligned boxes, and non-maximum suppression."""
