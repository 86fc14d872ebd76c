"""What each command does. Its docstring is its help."""

import contextlib
import importlib.util
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tkernels.tuning import store
from tkernels.tuning.entry import Entry
from tkernels.tuning.gpus import INTERPRETER, stand_in
from tkernels.tuning.lookup import served_by
from tkernels.tuning.provenance import triton_version
from tkernels.tuning.worker import Worker

from . import UsageError, caches, cases, log, results, shapes, table
from . import record as recorder
from . import report as reports
from .bench import Bench, InterpreterBench
from .cases import Case
from .log import Record
from .order import Order
from .progress import follow
from .prune import prune as prune_cases
from .sweep import identify
from .sweep import sweep as sweep_cases
from .warm import warm as compile_calls

_PRUNED, _SWEPT, _VERIFIED = "prune.jsonl", "sweep.jsonl", "verify.jsonl"


def record(args: Namespace) -> int:
    """Run a script, and note its calls for `sweep`, `warm` and `perf run`. Needs no GPU."""
    recorder.run_script(args.script, args.arguments, args.output)
    return 0


def prune(args: Namespace) -> int:
    """Compile every candidate, and drop those that spill or lose vector width. Needs no GPU."""
    chosen = _select(args, cases.swept(args.interpret), args.interpret)
    with log.appending(args.results / _PRUNED) as (known, append):
        events = prune_cases(_order(args, chosen, known), args.arch)
        return follow(events, len(chosen), append)


def sweep(args: Namespace) -> int:
    """Time every candidate on every case. Run it again to carry on where it stopped."""
    bench = _bench(args)
    chosen = _select(args, cases.swept(tiny=not bench.gpus), isinstance(bench, InterpreterBench))
    pruned = log.read(args.results / _PRUNED)
    with log.appending(args.results / _SWEPT) as (known, append):
        return _measure(args, bench, _order(args, chosen, [*pruned, *known]), append)


def verify(args: Namespace) -> int:
    """Time the heuristic and the table against the best, on swept sizes and between them."""
    bench = _bench(args)
    swept = cases.swept(tiny=not bench.gpus)
    chosen = _select(
        args, [*cases.between(tiny=not bench.gpus), *swept], isinstance(bench, InterpreterBench)
    )
    earlier = log.read(args.results / _SWEPT)
    entries = _shipped() if args.shipped else _distilled(args.results / _SWEPT)
    # Swept cases are not screened again, but are raced afresh: a winner's own time flatters it.
    screened = [each for each in earlier if each.stage == log.SCREEN]
    pruned = log.read(args.results / _PRUNED)
    with log.appending(args.results / _VERIFIED) as (known, append):
        order = _order(args, chosen, [*pruned, *screened, *known], entries)
        status = _measure(args, bench, order, append)
    for (gpu, triton), measured in results.finished([*screened, *known]).items():
        table_of_gpu = [entry for entry in entries if (entry.gpu, entry.triton) == (gpu, triton)]
        measured = [each for each in measured if _is_verified(each, chosen, table_of_gpu)]
        listed = {Case(entry.space, entry.dtype, entry.sizes) for entry in table_of_gpu}
        lines, met = reports.verdict(measured, listed)
        print("", reports.title(gpu, triton), *lines, sep="\n")
        status |= not met
    return status


def report(args: Namespace) -> int:
    """Plot how much the configuration matters, and the heuristic's distance from the best."""
    for (gpu, triton), measured in _finished(args.results / _SWEPT).items():
        title = reports.title(gpu, triton)
        print(title, *reports.summary(measured), sep="\n")
        if importlib.util.find_spec("matplotlib") is None:
            print("No plot: matplotlib is not installed.\n")
            continue
        path = (args.results / store.file_name(f"{gpu} triton {triton}")).with_suffix(".png")
        reports.plot(measured, title, path)
        print(f"Plot: {path}\n")
    return 0


def export(args: Namespace) -> int:
    """Write the table that tkernels ships, one for each GPU model that was swept."""
    finished = _finished(args.results / _SWEPT)
    timed = {key: measured for key, measured in finished.items() if key[0] != INTERPRETER.name}
    refusal = "timings of the interpreter say nothing about a GPU, and are never exported"
    if not timed:
        raise UsageError(refusal)
    if timed.keys() != finished.keys():
        print(refusal)
    for (gpu, triton), measured in timed.items():
        path = table.cache(gpu, measured) if args.cache else table.ship(gpu, measured, args.tables)
        print(f"{path}: {len(measured)} entries for {gpu} with Triton {triton}")
    return 0


def retune(args: Namespace) -> int:
    """Sweep the problems whose entries in your cache are stale, and save the winners there."""
    bench = _bench(args)
    with contextlib.closing(Worker(args.timeout)) as worker:
        gpu = identify(worker, bench)
    if not (chosen := caches.stale(gpu)):
        print(f"Your cache has no stale entry for {gpu.name}.")
        return 0
    with log.appending(args.results / _SWEPT) as (known, append):
        status = _measure(args, bench, _order(args, chosen, known), append)
    measured = results.finished(known).get((gpu.name, triton_version()), [])
    if measured := [each for each in measured if each.subject.case in chosen]:
        print(
            f"{table.cache(gpu.name, measured)}: {len(measured)} of {len(chosen)} are tuned again"
        )
    return status


def merge(args: Namespace) -> int:
    """Take the entries of other caches into yours. Of two for one problem, the better stays."""
    for path, offered, taken in caches.merge(args.caches, args.into or store.cache_folder()):
        print(f"{path}: took {taken} of {offered} entries")
    return 0


def warm(args: Namespace) -> int:
    """Compile what a recorded script needs, so that its first step does not."""
    calls, is_present = shapes.calls_in(args.shapes), args.arch is None
    if is_present and not torch.cuda.is_available():
        raise UsageError("there is no GPU to compile for; name one, such as --arch 90 for an H100")
    gpu = Bench().gpu() if is_present else stand_in(args.arch)
    return compile_calls(calls, gpu, is_present, max(args.jobs, 1))


def _bench(args: Namespace) -> Bench:
    """The device to time on. With a cluster, this machine need not have a GPU."""
    if args.bench is not None:
        return args.bench
    if not args.interpret and (torch.cuda.is_available() or args.ray not in (None, "local")):
        return Bench()
    if args.require_gpu and not args.interpret:
        raise UsageError("there is no GPU to time")
    print("Timing the interpreter, not a GPU. The results are labelled, and cannot be exported.")
    return InterpreterBench()


def _select(args: Namespace, grid: list[Case], is_interpreted: bool) -> list[Case]:
    pool = shapes.read(args.shapes).cases if args.shapes else grid
    if args.shapes and is_interpreted:
        pool = [*dict.fromkeys(case.tiny() for case in pool)]
    chosen = [
        case
        for case in pool
        if (not args.spaces or {case.space, case.space.partition(":")[0]} & {*args.spaces})
        and case.dtype in (args.dtypes or [case.dtype])
    ]
    if not chosen:
        raise UsageError(f"{args.shapes or 'the grid'} has no case of those spaces and dtypes")
    return chosen


def _order(
    args: Namespace,
    chosen: Sequence[Case],
    known: Sequence[Record],
    entries: Sequence[Entry] | None = None,
) -> Order:
    return Order(chosen, known, time.time() + args.budget, args.timeout, args.jobs, entries)


def _measure(args: Namespace, bench: Bench, order: Order, append: Callable[[Record], None]) -> int:
    if args.ray is None:
        with contextlib.closing(sweep_cases(order, bench)) as events:
            return follow(events, len(order.cases), append)
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray: pip install 'tkernels[ray]'")
    from . import cluster

    with cluster.connected(args.ray):
        nodes = cluster.models(bench, order)
        total = len(order.cases) * len(nodes)
        return follow(cluster.distribute(order, bench, nodes), total, append)


def _finished(path: Path) -> dict[tuple[str, str], list[results.CaseResult]]:
    if not path.exists():
        raise UsageError(f"{path} does not exist: run `sweep` first")
    if finished := results.finished(log.read(path)):
        return finished
    raise UsageError(f"{path} has no finished results for today's kernels")


def _distilled(path: Path) -> list[Entry]:
    """The tables that `export` would write."""
    return [entry for measured in _finished(path).values() for entry in table.distil(measured)]


def _shipped() -> list[Entry]:
    return [entry for path in sorted(store.TABLES.glob("*.json")) for entry in caches.read(path)]


def _is_verified(
    result: results.CaseResult, chosen: Sequence[Case], entries: Sequence[Entry]
) -> bool:
    """Whether the race was against this table, and not an earlier one."""
    subject = result.subject
    return subject.case in chosen and result.served == served_by(entries, subject.problem).config
