"""Pickles of models that version 0.1 accelerated hold these names."""

from tkernels.compat.pyg.fusing import Fused

Sage = Graph = Fused
