"""Describes the interface of whichever tkernels is imported, as data that JSON can hold."""

import argparse
import importlib
import inspect
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

import tkernels

ROOT = Path(tkernels.__file__).parents[1]
DATA = Path(__file__).with_name("data")


def public_names():
    """A module's `__all__`, or else the functions and classes that it defines."""
    adapters = [f"compat.{found.name}" for found in pkgutil.iter_modules(tkernels.compat.__path__)]
    for path in ("tkernels", *(f"tkernels.{x}" for x in ("testing", "tuning", *adapters))):
        module = importlib.import_module(path)
        own = [x for x, value in vars(module).items() if getattr(value, "__module__", "") == path]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                yield f"{path}:{name}"


def parameters(value):
    """Each as [name, kind, default], or None for an exception or an alias of a type."""
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    if is_error or not (inspect.isclass(value) or inspect.isfunction(value)):
        return None
    return [
        [each.name, each.kind.name, _default(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return "<function>" if inspect.isfunction(value) else repr(value)


def schema(operator):
    return str(getattr(torch.ops.tkernels, operator).default._schema)


def spaces(call):
    """The search spaces that a function reaches."""
    return {
        choice.space.name: {
            "parameters": {name: list(values) for name, values in choice.space.values.items()},
            "sizes": sorted(choice.sizes),
        }
        for choice in tkernels.explain(call).choices
    }


def make_targets():
    return re.findall(r"^([a-z]+):", (ROOT / "Makefile").read_text(), flags=re.M)


def make_variables():
    return sorted(set(re.findall(r"\$\(([A-Z]+)\)", (ROOT / "Makefile").read_text())) - {"RUN"})


def gpu_module():
    """The one that `make gpu` passes its ARGS to."""
    return re.search(r"^gpu:.*\n\t.* -m (\S+)", (ROOT / "Makefile").read_text(), flags=re.M)[1]


def gpu_stages():
    (stages,) = (each for each in _parser_of(gpu_module())._actions if not each.option_strings)
    return re.search(r"any of ([^;]+)", stages.help)[1].split(", ")


def flags():
    """By command, then by flag, or by position for an argument that has none."""
    modules = {"tkernels": "tkernels", "perf": "perf", "autotune": "autotune"}
    found = {}
    for command, module in {**modules, "make gpu": gpu_module()}.items():
        found.update(_flags(command, _parser_of(module)))
    return found


def run_module(module, *arguments):
    """The exit status of `python -m module arguments`, run in this process."""
    with mock.patch.object(sys, "argv", [module, *map(str, arguments)]):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as stop:
            return stop.code
    return 0


def _parser_of(module):
    parser = argparse.ArgumentParser
    with (
        mock.patch.object(parser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        mock.patch.object(parser, "parse_intermixed_args", parse),
    ):
        run_module(module)
    return parse.call_args.args[0]


def _flags(command, parser):
    own = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
        elif action.dest != "help":
            for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
                default = "varies" if flag == "--jobs" else str(action.default)
                own[flag] = {
                    "nargs": action.nargs,
                    "required": action.required and action.nargs not in ("*", "..."),
                    "default": default.replace(f"{ROOT}/", ""),
                    "choices": list(action.choices or ()),
                }
    yield command, own
