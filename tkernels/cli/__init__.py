"""The `tkernels` command."""

import argparse
import contextlib
import importlib
import io
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

import tkernels
from tkernels.runtime.mode import has_triton

if TYPE_CHECKING:
    from tkernels.testing import Run


class CommandError(Exception):
    """Ends a command with one line and a non-zero exit."""


class Backend(NamedTuple):
    """How tensors reach the kernels on this machine."""

    device: torch.device
    description: str | None  # None if they cannot
    is_fast: bool = False  # enough for large inputs
    runs: Sequence["Run"] = ()  # the emulator's launches so far


def add_compiled_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compiled",
        action="store_true",
        help="run the PTX compiled for an H100 on the CPU; needs a C compiler, and no GPU",
    )


@contextlib.contextmanager
def kernel_backend(compiled: bool = False) -> Iterator[Backend]:
    cpu = torch.device("cpu")
    if not has_triton():
        if compiled:
            raise CommandError("--compiled needs Triton, which is not installed")
        yield Backend(cpu, None)
    elif compiled:
        try:
            with tkernels.testing.execute(90, seed=0) as runs:
                yield Backend(cpu, "the PTX for an H100, emulated on the CPU", True, runs)
        except tkernels.testing.NoCompiler as error:
            raise CommandError(error) from error
    elif torch.cuda.is_available():
        yield Backend(torch.device("cuda"), torch.cuda.get_device_name(), True)
    else:
        with tkernels.testing.interpret():
            yield Backend(cpu, "Triton's interpreter, since there is no GPU")


def main(argv: Sequence[str] | None = None) -> int:
    """Each module in `commands` is one: its docstring, `add_arguments(parser)` and `run(args)`."""
    from tkernels.cli import commands, tools

    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in tools.SUMMARIES:
        return tools.run(argv)
    parser = argparse.ArgumentParser(prog="tkernels", description=tkernels.__doc__)
    parser.add_argument("--version", action="version", version=tkernels.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        description = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    for name, summary in tools.SUMMARIES.items():
        subparsers.add_parser(name, help=summary)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may lack a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except CommandError as error:
        print(f"tkernels {args.command}: {error}", file=sys.stderr)
        return 1
