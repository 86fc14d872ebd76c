"""`tkernels perf`. Each command is a module: its docstring, `add_arguments` and `run`."""

import argparse
import importlib
import shlex
import sys
from collections.abc import Sequence

from .. import SUMMARY, PerfError

_COMMANDS = ("run", "host", "static", "compare", "plot", "dashboard", "publish")


def main(argv: Sequence[str] | None = None, prog: str = "python -m perf") -> int:
    """The exit status is 1 for a bad finding, and 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog=prog, description=SUMMARY)
    subparsers = parser.add_subparsers(dest="command", required=True)
    try:
        # Only the command asked for is imported: `run` needs no library for plots.
        for name in [name for name in _COMMANDS if name in argv[:1]] or _COMMANDS:
            module = importlib.import_module(f"{__name__}.{name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = subparsers.add_parser(name, help=summary, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run, command_line=f"{prog} {shlex.join(argv)}")
        args = parser.parse_args(argv)
        return args.run(args)
    except ModuleNotFoundError as error:
        message = f"needs {error.name}: pip install 'tkernels[perf]'"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except PerfError as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"perf: {message}", file=sys.stderr)
    return 2
