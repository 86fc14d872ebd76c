"""One tuned configuration, as the user's cache and the shipped tables hold it."""

from dataclasses import dataclass

from tkernels.tuning import files, provenance
from tkernels.tuning.space import Config, Sizes, Space, spell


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

    def __post_init__(self) -> None:
        if not all(0 <= size < 2**63 for size in self.sizes.values()):
            raise files.FormatError(f"no tensor has the sizes {spell(self.sizes)}")

    def group(self) -> tuple[object, ...]:
        """Equal for entries that differ only in their sizes."""
        return self.gpu, self.triton, self.space, self.dtype

    def identity(self) -> tuple[object, ...]:
        return *self.group(), frozenset(self.sizes.items())

    def objection(self, space: Space) -> str | None:
        """Why the entry must not be used, or None."""
        if stale := provenance.staleness(self.triton, self.kernels, self.kernel_hash):
            return stale
        fits = self.config in space and self.sizes.keys() == set(space.sizes)
        return None if fits else "not in the search space"

    def __str__(self) -> str:
        return (
            f"{self.space} {self.dtype} {spell(self.sizes)}: {spell(self.config)} "
            f"took {self.microseconds:.1f} us on {self.gpu} "
            f"(heuristic: {self.heuristic_microseconds:.1f})"
        )
