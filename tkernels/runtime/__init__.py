"""What every operator shares: checks, torch registration, plans and the launcher.

Only `compiler`, `cubin`, `launcher` and `device` import Triton, and nothing imports them until a
kernel is needed.
"""
