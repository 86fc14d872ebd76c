"""Run by test_launcher.py: the GPU path on CPU tensors, through Triton's own driver and C launcher.

Only libcuda is a stub. What reaches it is decoded by the parameter list in the kernel's PTX, and
must be what the call's plan says: launched directly or by Triton's public call, and in a replay.
"""

import contextlib
import ctypes
import re
import struct
import sys
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import tkernels
from tests.backends import watching
from tests.support import boxes, far_apart
from tkernels.runtime import compiler, launcher, mode
from tkernels.runtime.arguments import Const, Number, leaves
from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Operand

STREAM, GPU, CPU = 0x1234, Gpu("stub", 90, 132), torch.device("cpu")
FORMATS = {
    torch.float32: "f",
    torch.float64: "d",
    torch.int32: "i",
    torch.int64: "q",
    torch.uint32: "I",
}


class Config(ctypes.Structure):
    _fields_ = (("dims", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


def encoded(leaf, values, index_dtype):
    if isinstance(leaf, Operand):
        return struct.pack("Q", values[leaf.number].data_ptr())
    dtype = leaf.dtype if isinstance(leaf, Number) else index_dtype
    return struct.pack(FORMATS[dtype], leaf)


class Checked(mode.Mode):
    """Traces each call, to know what to expect, and then makes it as a GPU's would be made."""

    def __init__(self):
        self.expected, self.received, self.device = [], [], 0
        self.launcher, self.replays = None, False

    def stand_in(self, device):
        return mode.Target(GPU, None)

    def run(self, plan, args):
        buffers = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype) for x in plan.buffers]
        for launch in plan.launches:
            ptx = compiler.compile_launch(launch, 90, 0).asm["ptx"]
            entry = re.search(r"\.entry .*?\)", ptx, re.S)[0]
            sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
            passed = [x for x in leaves(launch.args) if not isinstance(x, Const)]
            values = [encoded(x, [*args, *buffers], launch.index_dtype) for x in passed]
            assert sizes[:-2] == [len(x) for x in values]  # Triton adds two scratch pointers
            self.expected.append(
                ([launch.programs, 1, 1, 32 * launch.num_warps], STREAM, 0, values)
            )
        self.buffers, self.launcher.allocate = iter(buffers), self.allocate
        if self.replays:
            return self.launcher.replay(plan)(*args)
        with (
            mock.patch.object(mode, "blocks", []),
            mock.patch.dict(mode.launchers, {CPU: self.launcher}),
        ):
            return getattr(torch.ops.tkernels, plan.name)(*args)

    def allocate(self, shape, strides, dtype):
        return next(self.buffers)

    def on_launch(self, config, params):
        expected = self.expected[len(self.received) :]
        sizes = [len(x) for x in expected[0][-1]] if expected else []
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
    for n in (0, 12, 4):  # new sizes: for kernels that are loaded, and then for their templates
        tkernels.nms(boxes(70 + n), x.view(-1)[: 70 + n], 0.5)
        tkernels.assign_boxes(boxes(3 + n), boxes(72 + n), 0.5 + n / 99, force="ties")
        tkernels.linear_assignment(x[: 5 + n])
        tkernels.scatter_max(x[: 8 + n], torch.zeros(8 + n, dtype=torch.int64), 0, 2 + n)


def check_the_gpu_fixture(active):
    """What `backend` does on a GPU: it notes what the driver gets, and forces configurations."""
    grids = []
    for active.device, configs in enumerate(
        [{}, {"elementwise_flat": {"COLS": 512, "num_warps": 2}}]
    ):
        before = len(active.received)
        with watching(CPU, configs) as launches:
            calls()
        grids.append([[*each.grid, 1, 1, 32 * each.launch.num_warps] for each in launches])
        assert grids[-1] == [dims for dims, *_ in active.received[before:]]
        assert len(launches) == sum(len(plan.launches) for plan in launches.plans)
    assert (grids[0][0], grids[1][0]) == ([3, 1, 1, 128], [5, 1, 1, 64])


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
    active.launcher = launcher.Launcher(CPU, GPU, driver)

    with mode.use(active):
        full = mock.patch.object(driver.utils, "load_binary", side_effect=MemoryError)
        with full, pytest.raises(MemoryError):
            calls()
        active.expected.clear()
        calls()  # a load that failed is tried again
        launches = len(active.received)
        templates = active.launcher.templates.values()
        assert {len(each.examples) for each in templates if each is not None} >= {2}
        active.device = 1  # another device is current, and must be so again afterwards
        calls()
        assert active.device == 1

        knobs = triton.knobs.runtime
        for hooks in (knobs.launch_enter_hook, knobs.launch_exit_hook):
            profiled = []
            hooks.add(profiled.append)
            calls()
            hooks.remove(profiled.append)
            assert len(profiled) == launches

        profiled = []
        with mock.patch.object(knobs, "launch_exit_hook", profiled.append):  # in place of the chain
            calls()
        assert len(profiled) == launches

        active.replays = True
        calls()

        active.launcher, active.replays = launcher.Launcher(CPU, GPU, driver), False
        with mock.patch.object(launcher, "DIRECT_LAUNCH", False):
            calls()
    assert active.received == active.expected
    with mock.patch.dict(mode.launchers, {CPU: active.launcher}):
        check_the_gpu_fixture(active)
    print(len(active.received), "launches")


if __name__ == "__main__":
    main(sys.argv[1])
