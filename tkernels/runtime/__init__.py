"""What every operator shares: checks, torch registration, layouts and the launcher.

Only `compiler`, `cubin`, `launcher` and `kernels` import Triton, and nothing imports them until a
kernel is needed.
"""
