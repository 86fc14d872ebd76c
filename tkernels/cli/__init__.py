"""The `tkernels` command."""

import argparse
import contextlib
import importlib
import io
import pkgutil
import sys
from collections.abc import Iterator, Sequence

import torch

import tkernels
from tkernels.runtime.mode import has_triton


class CommandError(Exception):
    """Ends a command with one line and a non-zero exit."""


@contextlib.contextmanager
def kernel_backend() -> Iterator[tuple[torch.device, str | None]]:
    """The device on which tensors reach the kernels here, and its name; None if there is no way."""
    if not has_triton():
        yield torch.device("cpu"), None
    elif torch.cuda.is_available():
        yield torch.device("cuda"), torch.cuda.get_device_name()
    else:
        with tkernels.testing.interpret():
            yield torch.device("cpu"), "Triton's interpreter, since there is no GPU"


def main(argv: Sequence[str] | None = None) -> int:
    """Each module in `commands` is one: its docstring, `add_arguments(parser)` and `run(args)`."""
    from tkernels.cli import commands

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
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may lack a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except CommandError as error:
        print(f"tkernels {args.command}: {error}", file=sys.stderr)
        return 1
