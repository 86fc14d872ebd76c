"""A private name of torch or Triton that has gone costs speed, and nothing else."""

import subprocess
import sys

import pytest
import torch

import tkernels

GUARD = """
import importlib, torch, tkernels
from tkernels.runtime import guard

class Without:
    def __init__(self, real): self.real = real
    def __getattr__(self, name):
        if name == missing: raise AttributeError(name)
        return getattr(self.real, name)

real = torch._C
for missing in {names}:
    torch._C = Without(real)  # torch itself still needs them, so only while `guard` is imported
    try:
        importlib.reload(guard)
    finally:
        torch._C = real
    x = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True)
    assert guard.route([x.detach()]) == guard.DISPATCHER, missing
    assert tkernels.add(x, 1).tolist() == [[1, 1, 3, 3]]
    assert tkernels.add(x.detach(), 1, out=torch.empty(1, 4)).tolist() == [[1, 1, 3, 3]]
    data = tkernels.scatter_nd_(torch.zeros(2), torch.tensor([[1]]), torch.ones(1))
    assert data.tolist() == [0, 1]
    tkernels.box_iou_loss(x, torch.tensor([[-1.0, -1, 3, 3]]), mode="iou").sum().backward()
    assert x.grad.tolist() == [[0.125, 0.125, -0.125, -0.125]], x.grad
"""
NAMES = [
    "_is_tracing",
    "_len_torch_dispatch_stack",
    "_is_torch_function_mode_enabled",
    "_are_functorch_transforms_active",
]


def test_without_a_name_every_call_is_dispatched():
    result = subprocess.run(
        [sys.executable, "-c", GUARD.format(names=NAMES)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_differentiating_below_the_dispatcher_without_its_guards(monkeypatch):
    monkeypatch.delattr(torch._C, "_dispatch_key_parse")
    x = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True)
    torch.ops.tkernels.box_iou(
        x, torch.tensor([[-1.0, -1, 3, 3]]), None, 0.0, "xyxy", "iou", "aligned", None
    ).sum().backward()
    assert x.grad.tolist() == [[-0.125, -0.125, 0.125, 0.125]]


@pytest.mark.kernel
def test_a_launcher_without_inductors_allocator(monkeypatch):
    from perf.timing.stub import Stub

    monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cpu")
    with Stub().installed():
        assert tkernels.add(torch.ones(3, 2).T, 1).stride() == (1, 2)
