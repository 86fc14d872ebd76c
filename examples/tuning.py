"""Tunes a call on this GPU, and shows where its configuration comes from before and after.

Without a GPU it times Triton's interpreter, which says nothing about one. The winner is saved in
your cache, where `tkernels info` lists it.
"""

import contextlib

import torch

import tkernels

has_gpu = torch.cuda.is_available()
x = torch.rand(2**24, device="cuda") if has_gpu else torch.rand(1000)

with contextlib.nullcontext() if has_gpu else tkernels.testing.interpret():
    print(tkernels.explain(tkernels.squared_difference, x, 0.5))
    with tkernels.tune(budget=60):
        tkernels.squared_difference(x, 0.5)  # or a whole training step
    print(tkernels.explain(tkernels.squared_difference, x, 0.5))
