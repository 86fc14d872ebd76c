"""Writes docs/reference.md from the docstrings: `make docs`."""

import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tkernels

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_SECTIONS = {
    "Boxes": ("ops.boxes",),
    "Losses": ("ops.losses",),
    "Matching and assignment": ("ops.matching",),
    "Scatter and segments": ("ops.scatter",),
    "Message passing": ("ops.graphs",),
    "Elementwise": ("ops.elementwise",),
    "Tuning and testing": ("tuning", "testing"),
}
_HEAD = """\
<!-- Written by `make docs` from the docstrings. Edit those. -->
# Reference

The examples assume `import torch, tkernels`, and run as tests. [rules.md](rules.md) holds what all
operators share, and [compat.md](compat.md) lists the adapters for other frameworks.
"""


def documented() -> dict[str, Any]:
    found = {name: getattr(tkernels, name) for name in tkernels.__all__}
    return found | {
        f"testing.{x}": getattr(tkernels.testing, x)
        for x in ("interpret", "execute", "Run", "record")
    }


def _signature(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    return textwrap.fill(text, 100, subsequent_indent=" " * (len(name) + 1))


def _markdown(docstring: str) -> str:
    prose, mark, example = docstring.partition(">>>")
    prose, _, arguments = prose.partition("Args:\n")
    prose = re.sub(r"^([a-z_, ]+): ", r"- `\1`: ", prose, flags=re.M)
    items = re.sub(r"^(\S[^:]*):", r"- `\1`:", textwrap.dedent(arguments), flags=re.M)
    parts = [part.strip().replace("\n    ", "\n  ") for part in (prose, items) if part]
    return "\n\n".join([*parts, f"```pycon\n{mark}{example}\n```"] if example else parts)


def _members(packages: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """The packages' public names in the order of their source, with the types of results last."""
    for package in packages:
        inside = {
            name: inspect.unwrap(value)
            for name, value in documented().items()
            if value.__module__.startswith(f"tkernels.{package}.")
        }
        order = {
            name: (inspect.isclass(x), inspect.getsourcelines(x)[1]) for name, x in inside.items()
        }
        yield from sorted(inside.items(), key=lambda item: order[item[0]])


def page() -> str:
    contents, body = ["| Subject | Names |", "|---|---|"], []
    for title, packages in _SECTIONS.items():
        members = dict(_members(packages))
        links = [f"[`{name}`](#{name.replace('.', '').lower()})" for name in members]
        contents.append(f"| {title} | {' '.join(links)} |")
        body.append(f"## {title}")
        common = inspect.getdoc(inspect.getmodule(next(iter(members.values())))) or ""
        if remarks := common.partition("\n\n")[2]:
            body.append(_markdown(remarks))
        for name, value in members.items():
            signature = f"```python\n{_signature(name, value)}\n```"
            body += [f"### {name}", signature, _markdown(inspect.getdoc(value) or "")]
    return "\n\n".join([_HEAD.rstrip(), "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
