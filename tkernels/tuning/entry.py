"""One tuned configuration, as the user's cache and the shipped tables hold it."""

import functools
from dataclasses import dataclass

from tkernels.tuning import files, gpus, provenance
from tkernels.tuning.calls import StoredCall, fingerprint
from tkernels.tuning.space import UNTUNED, Config, Sizes, Space, spell


@dataclass(frozen=True)
class Entry:
    gpu: str
    space: str
    dtype: str
    sizes: Sizes
    config: Config
    microseconds: float
    heuristic_microseconds: float
    triton: str
    kernels: tuple[str, ...]
    kernel_hash: str
    call: StoredCall | None = None  # the call that was timed
    launch_hash: str = ""  # of how that call was launched, with `config`
    untried: int = 0  # how many candidates a budget left no time for; they are the space's last

    def __post_init__(self) -> None:
        if not all(0 <= size < 2**63 for size in self.sizes.values()):
            raise files.FormatError(f"no tensor has the sizes {spell(self.sizes)}")

    def group(self) -> tuple[object, ...]:
        """A key that is equal for entries that differ only in their sizes."""
        return self.gpu, self.triton, self.space, self.dtype

    def identity(self) -> tuple[object, ...]:
        return *self.group(), frozenset(self.sizes.items())

    def objection(self, space: Space) -> str | None:
        """Why the entry must not be used, or None."""
        if stale := provenance.staleness(self.triton, self.kernels, self.kernel_hash):
            return stale
        fits = self.config in space and self.sizes.keys() == set(space.sizes)
        if not fits:
            return "not in the search space"
        if self.call and self.launch_hash != launch_hash(self.call, self.space, self.config):
            return "stale: the launch has changed"
        return None

    def __str__(self) -> str:
        return (
            f"{self.space} {self.dtype} {spell(self.sizes)}: {spell(self.config)} "
            f"took {self.microseconds:.1f} us on {self.gpu} "
            f"(heuristic: {self.heuristic_microseconds:.1f})"
        )


def launch_hash(call: StoredCall, space: str, config: Config) -> str:
    """A hash of how `call` is launched with `config`.

    The plan is for one stand-in GPU, so that any machine can check the hash.
    """
    return _launch_hash(call, space, tuple(config.items()))


@functools.lru_cache(maxsize=4096)
def _launch_hash(call: StoredCall, space: str, config: tuple[tuple[str, int], ...]) -> str:
    try:
        plan = call.plan(gpus.stand_in(90), **UNTUNED, **{space: dict(config)})
    except Exception:  # a file must never fail the call that looks into it
        return "no such call"
    is_reached = space in [choice.space.name for choice in plan.choices]
    return fingerprint(plan) if is_reached else "no such call"
