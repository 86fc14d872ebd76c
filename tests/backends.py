"""The ways in which one test body is run."""

import contextlib

import torch
from torch.utils._pytree import tree_map_only

import tkernels
from tkernels.runtime import mode
from tkernels.runtime.arguments import Const

_audited = set()


class Backend:
    """`backend(fn, *args)` calls `fn` with its tensors on the backend, and returns CPU tensors."""

    def __init__(self, name):
        self.name = name
        self.device = torch.device("cuda" if name == "cuda" else "cpu")
        self._blocks = []  # the launches of each `using`

    @property
    def launches(self):
        return [launch for block in self._blocks for launch in block]

    def put(self, x):
        """`x` on the backend's device, with the same strides and alignment."""
        if x.device.type == self.device.type:
            return x
        storage = x.detach().untyped_storage().cuda()
        moved = torch.empty(0, dtype=x.dtype, device=self.device)
        moved.set_(storage, x.storage_offset(), x.shape, x.stride())
        return moved.requires_grad_(x.requires_grad)

    def __call__(self, fn, *args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, self.put, (args, kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, fn(*args, **kwargs))

    @contextlib.contextmanager
    def using(self, seed=0, **configs):
        """Run under this interleaving, and with these configurations by name of search space."""
        if self.name == "reference":
            yield
            return
        if self.name == "cuda":
            block = watching(torch.device("cuda", torch.cuda.current_device()), configs)
        else:
            block = getattr(tkernels.testing, self.name)(seed=seed, configs=configs)
        with block as launches:
            self._blocks.append(launches)
            yield

    def audit(self):
        """Check the compiled code of what ran, for what running could not show."""
        from tkernels.testing import audit

        for recorded in self.launches:
            key = recorded.launch.signature
            if key not in _audited:
                audit(recorded.compiled)
                assert not any(map(loses_constants, recorded.launch.args)), recorded.name
                _audited.add(key)


def loses_constants(argument):
    """Triton 3.6 may silently turn constants into None, in a tuple `inner` that has values too.

    It notes a tuple's type each time that one of its own fields is set: first the values and then
    the constants, each in order. So the last to be set must not come between `inner`'s two kinds,
    as in `(inner, value)` and `(constant, inner)`.
    """
    if not isinstance(argument, tuple):
        return False
    leaves = [(isinstance(x, Const), n) for n, x in enumerate(argument) if not isinstance(x, tuple)]
    for n, inner in enumerate(argument):
        if isinstance(inner, tuple) and leaves:
            kinds = {isinstance(x, Const) for x in inner if not isinstance(x, tuple)}
            if len(kinds) == 2 and (False, n) < max(leaves) < (True, n):
                return True
    return any(map(loses_constants, argument))


@contextlib.contextmanager
def watching(device, configs):
    """Yields the launches on a GPU, whose calls take their usual routes with `configs` forced."""
    from triton.runtime import driver

    from tkernels.testing.launchers import Watched
    from tkernels.testing.modes import Launching

    ordinary = mode.launcher_for(device)
    launcher = Watched(device, ordinary.gpu, driver.active, configs)
    with mode.use(Launching(device, launcher, ordinary.replay)):
        yield launcher.launches
