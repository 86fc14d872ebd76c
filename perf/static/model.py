"""A model of which limit binds on an H100. It ranks limits, and predicts no time.

Contention among atomics is not modelled.
"""

from typing import Literal

ARCH = 90

INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.7e9 / 3.0e12
"""132 multiprocessors of 128 lanes at 1.7 GHz, over 3.0 TB/s: 38 for each float32 written."""

LAUNCH_BYTES = 8e6
"""The assumption that a launch costs as much as moving this many bytes."""

Bound = Literal["launch", "memory", "instructions", "depends on data"]


def binding(launches: int, moved_bytes: int, instructions: float | None) -> Bound:
    """`instructions` is the total over all threads, or None where loops run as the data say."""
    if instructions is None:
        return "depends on data"
    costs: dict[Bound, float] = {
        "launch": launches * LAUNCH_BYTES,
        "memory": moved_bytes,
        "instructions": instructions / INSTRUCTIONS_PER_BYTE,
    }
    return max(costs, key=costs.__getitem__)
