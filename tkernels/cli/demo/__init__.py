"""SSD300 target assignment through all four kernel families."""
