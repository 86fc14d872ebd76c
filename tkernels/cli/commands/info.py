"""Show the versions and GPUs in use, and where launch configurations come from.

Lists the entries of the user's cache, and counts those of the shipped tables. An entry that will
not be used is marked with the reason.
"""

import argparse
import collections
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

import tkernels
from tkernels.runtime import mode
from tkernels.tuning import catalog, files, store
from tkernels.tuning.entry import Entry
from tkernels.tuning.gpus import INTERPRETER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="list the shipped entries and the search spaces too"
    )


def run(args: argparse.Namespace) -> int:
    print(*_versions(), *_gpus(), sep="\n")
    print("\nLook-up order: cache, shipped table, nearest entry, heuristic")
    print(*_folder("Cache", store.cache_folder(), in_full=True), sep="\n")
    print(*_folder("Shipped tables", store.TABLES, in_full=args.all), sep="\n")
    if args.all:
        print("Search spaces:")
        for name, space in catalog.spaces().items():
            print(f"  {name}: {len(space.candidates())} candidates over {', '.join(space.values)}")
    return 0


def _versions() -> Iterator[str]:
    yield f"tkernels {tkernels.__version__}"
    yield f"Python {platform.python_version()}"
    yield f"torch {torch.__version__}"
    if mode.has_triton():
        import triton

        yield f"Triton {triton.__version__}"
    else:
        yield "Triton is not installed: only CPU tensors work"


def _gpus() -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "No GPU: CPU tensors run in plain torch"
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        table = "a" if (store.TABLES / store.file_name(gpu.name)).exists() else "no"
        yield (
            f"GPU {index}: {gpu.name}, {gpu.multi_processor_count} multiprocessors, "
            f"{table} shipped table"
        )


def _folder(title: str, folder: Path, in_full: bool) -> Iterator[str]:
    yield f"{title}: {folder}"
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".json")
    except FileNotFoundError:
        paths = []
    except OSError as error:
        yield f"  ignored: {store.cause(error)}"
        return
    if not paths:
        yield "  none"
    for path in paths:
        yield from _file(path, in_full)


def _file(path: Path, in_full: bool) -> Iterator[str]:
    try:
        entries = store.read(path)
    except (OSError, files.FormatError) as error:
        yield f"  {path.name}: ignored: {store.cause(error)}"
        return
    states = [_state(entry, path) for entry in entries]
    counts = [f"{count} {state}" for state, count in collections.Counter(states).items()]
    yield f"  {path.name}: {'; '.join(counts) or 'empty'}"
    if any(entry.gpu == INTERPRETER.name for entry in entries):
        yield "    Timed in the interpreter, and used only there: these say nothing about a GPU."
    if in_full:
        yield from (f"    {entry} [{state}]" for entry, state in zip(entries, states, strict=True))


def _state(entry: Entry, path: Path) -> str:
    if path.name != store.file_name(entry.gpu):
        return "in another GPU's file"
    if entry.space not in catalog.spaces():
        return "stale: no such search space"
    if not mode.has_triton():
        return "unchecked without Triton"
    return entry.objection(catalog.spaces()[entry.space]) or "current"
