"""The ways in which one test body is run."""

import contextlib

import torch
from torch.utils._pytree import tree_map_only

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
            self._blocks.append([])
            with mode.use(
                _Forced(self._blocks[-1], configs) if configs else _Watch(self._blocks[-1])
            ):
                yield
            return
        from tkernels import testing

        with getattr(testing, self.name)(seed=seed, configs=configs) as launches:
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
    """Triton 3.6 silently turns the constants of `inner` into None in `(inner, value)`, if `inner`
    has values too. It notes a tuple's type as its own fields are set, and sets constants last.
    """
    if not isinstance(argument, tuple):
        return False
    is_mixed = is_stale = False
    for field in argument:
        if isinstance(field, tuple):
            is_mixed |= len({isinstance(x, Const) for x in field if not isinstance(x, tuple)}) == 2
        elif isinstance(field, Const):
            is_mixed = is_stale = False
        else:
            is_stale |= is_mixed
    return is_stale or any(map(loses_constants, argument))


def _recorded(plan):
    from tkernels.testing import RecordedLaunch

    return [RecordedLaunch(launch, plan.gpu.arch) for launch in plan.launches]


class _Watch:
    """Notes the launches of calls that take the ordinary path to a GPU."""

    def __init__(self, launches):
        self._launches = launches

    def notice(self, planner, device, args):
        if device.type == "cuda":
            self._launches += _recorded(planner(mode.ORDINARY.target(device).gpu))


class _Forced(mode.Mode):
    """Runs calls on a GPU with the given configurations, and notes their launches."""

    is_shared, is_observed = True, False

    def __init__(self, launches, configs):
        self._launches, self._configs = launches, configs

    def stand_in(self, device):
        target = mode.ORDINARY.target(device)
        return target and target._replace(configs=self._configs)

    def run(self, plan, args):
        self._launches += _recorded(plan)
        return mode.launcher_for(plan.device).replay(plan)(*args)
