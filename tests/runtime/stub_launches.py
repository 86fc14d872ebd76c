"""Run by test_launcher.py: the GPU path on CPU tensors, through Triton's own driver and C launcher.

Only libcuda is a stub. What reaches it is decoded by the parameter list in the kernel's PTX, and
must be what the plan says, on the direct path and the ordinary one alike.
"""

import contextlib
import ctypes
import itertools
import re
import struct
import sys
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import tkernels
from tests.support import boxes, far_apart
from tkernels.runtime import compiler, launcher, mode
from tkernels.runtime.plan import Const, Gpu, Multiple, Number, Operand, Scalar, leaves

STREAM = 0x1234
FORMATS = {
    torch.float32: "f",
    torch.float64: "d",
    torch.int32: "i",
    torch.int64: "q",
    torch.uint32: "I",
}


class Config(ctypes.Structure):
    _fields_ = (("dims", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


def encoded(leaf, slots, index_dtype):
    if isinstance(leaf, Operand):
        return struct.pack("Q", slots[leaf.slot].data_ptr())
    if isinstance(leaf, Scalar):
        leaf = Number(torch.as_tensor(slots[leaf.slot], dtype=leaf.dtype).item(), leaf.dtype)
    elif not isinstance(leaf, Number):
        leaf = Number(leaf.value if isinstance(leaf, Multiple) else leaf, index_dtype)
    return struct.pack(FORMATS[leaf.dtype], leaf.value)


class Checked(mode.Mode):
    def __init__(self):
        super().__init__()
        self.expected, self.received, self.device = [], [], 0

    def takes(self, device):
        return True

    def bind(self, planner, device):
        plan = planner(Gpu("stub", 90, 132))
        buffers = plan.allocate()
        each = itertools.cycle(buffers)
        with mock.patch.object(launcher, "allocator", return_value=lambda *_: next(each)):
            run = launcher.bind(plan)

        def checked(*args):
            for launch in plan.launches:
                ptx = compiler.compile_launch(launch, 90, 0).asm["ptx"]
                entry = re.search(r"\.entry .*?\)", ptx, re.S)[0]
                sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
                passed = [
                    x for x in leaves(launch.args) if x is not None and not isinstance(x, Const)
                ]
                values = [encoded(x, [*args, *buffers], launch.index_dtype) for x in passed]
                assert sizes[:-2] == [len(x) for x in values]  # Triton adds two scratch pointers
                self.expected.append(
                    ([launch.programs, 1, 1, 32 * launch.num_warps], STREAM, 0, values)
                )
            return run(*args)

        return checked

    def on_launch(self, config, params):
        sizes = [len(x) for x in self.expected[len(self.received)][-1]]
        values = [ctypes.string_at(params[i], size) for i, size in enumerate(sizes)]
        self.received.append(
            (config.contents.dims[:4], config.contents.stream, self.device, values)
        )

    @contextlib.contextmanager
    def switch_device(self, index):
        previous, self.device = self.device, index
        yield
        self.device = previous


def calls():
    x, index = torch.rand(40, 64), torch.tensor([[1], [1]])
    for number in (0.1, 1e30, float("-inf")):
        tkernels.add(x, number)
    tkernels.sub(torch.tensor(2**40), x[:, 1:].double(), alpha=0.1)
    tkernels.quantized_compare(x.byte(), x[0].char(), "lt", 0.1, 3, 0.3, -4)
    tkernels.box_iou(far_apart(boxes(3).byte()), boxes(70), offset=1)
    tkernels.bipartite_match(x, 0.3, row_offsets=[0, 7, 40])
    tkernels.scatter_nd(x.half(), index, x[:2].half(), "add")


def main(library):
    active = Checked()
    callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.POINTER(ctypes.c_void_p))(
        active.on_launch
    )
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(library, ctypes.RTLD_GLOBAL), "on_launch")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    driver = CudaDriver()
    driver.get_current_device = lambda: active.device
    driver.get_current_stream = lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    torch.cuda.device = active.switch_device

    with mode.use(active):
        full = mock.patch.object(driver.utils, "load_binary", side_effect=MemoryError)
        with full, pytest.raises(MemoryError):
            calls()
        calls()  # a load that failed is tried again
        launches = len(active.received)
        active.device = 1  # another device is current, and must be so again afterwards
        calls()
        assert active.device == 1

        profiled = []
        triton.knobs.runtime.launch_enter_hook.add(profiled.append)
        calls()
        triton.knobs.runtime.launch_enter_hook.remove(profiled.append)
        assert len(profiled) == launches

        launcher.DIRECT_LAUNCH = False
        active.forget()
        calls()
    assert active.received == active.expected
    print(len(active.received), "launches")


if __name__ == "__main__":
    main(sys.argv[1])
