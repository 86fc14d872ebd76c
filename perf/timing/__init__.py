"""Checking and timing workloads."""
