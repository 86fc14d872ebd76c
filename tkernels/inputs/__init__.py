"""Inputs that the demo, the checks, the benchmarks and the sweeps share. None needs Triton."""
