"""The static figures of a workload."""

from dataclasses import asdict, dataclass

from .model import Bound

Values = dict[str, float | None]


@dataclass
class Counts:
    """From the plans alone, so the same under every compiler."""

    launches: int  # torch's operators included: fills, copies, sorts
    syncs: int
    scratch_bytes: int
    traffic: float  # bytes handed to the launches, over those of inputs and results


@dataclass
class Kernel:
    name: str
    registers: int
    spilled_bytes: int
    load_bits: int
    store_bits: int
    reduce_bits: int
    code: int  # instructions in the binary


@dataclass
class Work:
    """From a run on real values, summed over its launches. `testing.Run` defines the counts."""

    shapes: str  # of the first inputs
    issued: int
    path: int
    sectors_read: int
    sectors_written: int
    atomics_issued: int
    main_programs: int  # of the launch that issues the most
    floor: int  # the sectors of the inputs and results
    chain: int | None = None

    def values(self) -> Values:
        return {name: x for name, x in asdict(self).items() if name not in ("shapes", "floor")}


@dataclass
class Figures:
    counts: Counts
    kernels: list[Kernel]
    instructions: float | None  # issued for each element; None where the data decide
    pressure: float | None  # those, over what an H100 can issue while it moves the fewest bytes
    atomics: float | None  # for each update
    hot_atomics: float | None  # on the busiest address, for each update of the fullest slot
    bound: Bound
    work: Work | None = None  # where the data decide, or the workload has a sample
    atomic_bytes: int | None = None  # in use at one time, at the workload's full size

    def values(self) -> Values:
        """The figures that a limit can name. Of a kernel's, the largest over all kernels."""
        kernels = [asdict(kernel) for kernel in self.kernels]
        return {
            **asdict(self.counts),
            **{name: max(each[name] for each in kernels) for name in kernels[0] if name != "name"},
            "instructions": self.instructions,
            "atomics": self.atomics,
            "hot_atomics": self.hot_atomics,
            "atomic_bytes": self.atomic_bytes,
            **(self.work.values() if self.work else {}),
        }


@dataclass
class RivalFigures:
    operators: int
    syncs: int
    scratch_bytes: int
