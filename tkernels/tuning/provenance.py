"""What code a timing was taken of, so that it is known to be stale once that code has changed.

Triton's own hash of a kernel includes its line number. This one ignores layout, comments and
docstrings: only a change to the code itself costs a table its entries.
"""

import ast
import functools
import hashlib
import pkgutil
import types
from collections.abc import Iterator
from typing import Any

from tkernels.runtime.arguments import Const, leaves
from tkernels.runtime.plan import Plan

_PACKAGES = ("tkernels.ops.", "tkernels.runtime.")  # a file may name no other module to import


def triton_version() -> str:
    """Major and minor: patch releases share their timings."""
    import triton

    return ".".join(triton.__version__.split(".")[:2])


def kernels_of(plan: Plan) -> tuple[str, ...]:
    """The plan's kernels and the device functions passed to them, as "module:function"."""
    functions = [launch.kernel for launch in plan.launches]
    for launch in plan.launches:
        functions += [leaf.value for leaf in leaves(launch.args) if isinstance(leaf, Const)]
    return tuple(sorted({_name(function) for function in functions if _is_ours(function)}))


def is_all_ours(plan: Plan) -> bool:
    """Whether all the plan's kernels belong to tkernels.

    A change to any other kernel could not be noticed, so its timings are not kept.
    """
    return all(_is_ours(launch.kernel) for launch in plan.launches)


@functools.cache
def source(kernels: tuple[str, ...]) -> str:
    """The code of `kernels`, and of all the device functions and constants that they use."""
    pending = [_resolve(name) for name in kernels]
    code: dict[str, str] = {}
    while pending:
        function = pending.pop()
        if not _is_ours(function) or _name(function) in code:
            continue
        (tree,) = ast.parse(function.src).body
        assert isinstance(tree, ast.FunctionDef)
        if ast.get_docstring(tree) is not None:
            del tree.body[0]
        used = list(_globals_used(tree, function.fn.__globals__))
        constants = [repr(each.value) for each in used if type(each).__name__ == "constexpr"]
        code[_name(function)] = "\n".join([ast.unparse(tree), *constants])
        pending += used
    return "\n".join(sorted(code.values()))


@functools.cache
def digest(kernels: tuple[str, ...]) -> str:
    return hashlib.sha256(source(kernels).encode()).hexdigest()[:16]


def staleness(triton: str, kernels: tuple[str, ...], kernel_hash: str) -> str | None:
    """Why a timing no longer holds, or None if it does."""
    if triton != triton_version():
        return f"stale: timed with Triton {triton}"
    if not kernels or kernel_hash != digest(kernels):
        return "stale: the kernel has changed"
    return None


def _is_ours(function: Any) -> bool:
    from triton import JITFunction

    return isinstance(function, JITFunction) and function.fn.__module__.startswith(_PACKAGES)


def _name(function: Any) -> str:
    return f"{function.fn.__module__}:{function.fn.__qualname__}"


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name) if name.startswith(_PACKAGES) else None
    except (ImportError, AttributeError, ValueError):
        return None


def _globals_used(tree: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name):
                yield scope.get(name)
            case ast.Attribute(ast.Name(name), member) if name in scope:
                if isinstance(scope[name], types.ModuleType):
                    yield vars(scope[name]).get(member)
