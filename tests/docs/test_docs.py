import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import torch

import tkernels
from tools import reference

pytest.importorskip("triton")
ROOT = reference.PAGE.parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(tkernels.__path__, "tkernels.")
    if not found.name.endswith("__main__")
]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path))


def run(name, text):
    names = {"torch": torch, "tkernels": tkernels}
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted
    assert not result.failed


def examples_in_docstrings():
    for module in MODULES:
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == module.__name__
            if is_own and ">>>" in (text := inspect.getdoc(value) or ""):
                yield pytest.param(text, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("text", list(examples_in_docstrings()))
def test_docstring_examples(text):
    run("docstring", text)


@pytest.mark.parametrize("page", [x for x in PAGES if ">>>" in x.read_text()], ids=lambda x: x.name)
def test_page_examples(page):
    run(page.name, page.read_text().replace("\n```", "\n\n```"))


def test_the_reference_is_current_and_has_an_example_for_each_function():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"
    for name, value in reference.documented().items():
        assert f"\n### {name}\n" in reference.PAGE.read_text()
        assert inspect.isclass(value) or ">>>" in value.__doc__, name


@pages
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())  # `kernel[grid](x)` is no link
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name})" not in readme] == []
