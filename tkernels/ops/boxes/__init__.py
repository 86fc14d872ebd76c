"""Overlap measures between axis-aligned boxes."""
