"""The tile of `edge_gradients_kernel`. The other launches take scatter's configurations."""

from tkernels.tuning import Config


def per_edge(features: int, vector: int) -> Config:
    """A cache line of each row at a time, or less if rows are short.

    Not tuned: it sets the order of a sum, and a gradient should not change with the tuning cache.
    """
    lanes = 1 if features <= vector else 2 if features <= 4 * vector else 8
    return {"PAIRS": 256 // lanes, "FEATURES": lanes * vector, "num_warps": 4}
