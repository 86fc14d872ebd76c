"""Launch configurations of the losses."""

FOCAL = {"BLOCK": 1024, "num_warps": 4}
"""Not tuned: the tile sets the order of a sum, and a loss should not change with the tuning cache.
"""
