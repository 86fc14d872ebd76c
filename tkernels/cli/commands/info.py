"""Show the versions and GPUs in use, and where launch configurations come from.

Lists the entries of the user's cache, and counts those of the shipped tables. An entry that will
not be used is marked with the reason.
"""

import argparse
import collections
from collections.abc import Iterator
from pathlib import Path

from tkernels.cli import environment
from tkernels.runtime import mode
from tkernels.tuning import catalog, files, store
from tkernels.tuning.entry import Entry
from tkernels.tuning.gpus import INTERPRETER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="list the shipped entries and the search spaces too"
    )


def run(args: argparse.Namespace) -> int:
    print(*environment.versions(), *environment.gpus(), sep="\n")
    print("\nLook-up order: cache, shipped table, nearest entry, heuristic")
    print(*_folder("Cache", store.cache_folder(), in_full=True), sep="\n")
    print(*_folder("Shipped tables", store.TABLES, in_full=args.all), sep="\n")
    if args.all:
        print("Search spaces:")
        for name, space in catalog.spaces().items():
            print(f"  {name}: {len(space.candidates())} candidates over {', '.join(space.values)}")
    return 0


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
    if path.parent != store.TABLES and any(state.startswith("stale") for state in states):
        yield "    `tkernels autotune retune` tunes stale problems again."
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
