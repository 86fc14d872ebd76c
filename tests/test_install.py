"""Each way to install gives a package that works away from the checkout.

The package goes into a folder of its own, and borrows torch from the running environment.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = "perf", "autotune"
pytestmark = pytest.mark.thorough


def run(*command, status=0, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the files as they are now, with a table to ship."""
    pytest.importorskip("build")
    folder = tmp_path / "source"
    for name in ("tkernels", *TOOLS):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    (folder / "tkernels/tuning/tables/example.json").write_text("{}")
    git = ("git", "-c", "user.name=tkernels", "-c", "user.email=tests@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run(*git, *step, cwd=folder)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_installed_commands_run(tmp_path, source, kind):
    requirement, site = f"git+file://{source}", tmp_path / "site"
    if kind != "git":
        run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=source)
        (requirement,) = (source / "dist").iterdir()
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)

    def files(package):
        found = [x for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc"]
        return {x.relative_to(package).as_posix() for x in found}

    tools = {f"{tool}/{name}" for tool in TOOLS for name in files(source / tool)}
    installed = files(site / "tkernels")
    assert installed == files(source / "tkernels") | tools - {"perf/results/README.md"}
    assert [x.name for x in site.iterdir() if x.name != "bin" and not x.suffix] == ["tkernels"]
    assert {"py.typed", "tuning/tables/example.json"} <= installed
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(site / "bin/tkernels", "info", **elsewhere)
    if kind == "wheel":
        as_a_user(functools.partial(run, site / "bin/tkernels", **elsewhere), tmp_path)


def as_a_user(tkernels, folder):
    """In a folder that has a `perf` of its own."""
    assert "identical to the reference path" in tkernels("demo", "--images", "2", "--compiled")
    (folder / "perf.py").write_text("N = 100")
    (folder / "train.py").write_text(
        "import perf, tkernels, torch; tkernels.add(torch.ones(perf.N), 1)"
    )
    tkernels("autotune", "record", "train.py")
    shapes = "--shapes", "shapes.json"
    sweep = "autotune", "sweep", *shapes, "--interpret", "--jobs", "0"
    ray = ["--ray"] * bool(importlib.util.find_spec("ray"))
    assert "1 of 1 cases are done" in tkernels(*sweep, *ray)
    briefly = "--device", "cpu", "--rounds", "3", "--no-compile", "--isolate"
    assert "add/100:float32" in tkernels("perf", "run", *shapes, *briefly)
    page = folder / tkernels("perf", "dashboard", "results").strip()
    assert "tkernels perf run --shapes" in page.read_text(encoding="utf-8")
    (folder / "site" / "jinja2.py").write_text("raise ModuleNotFoundError(name='jinja2')")
    assert (
        tkernels("perf", "dashboard", status=2)
        == "perf: needs jinja2: pip install 'tkernels[perf]'\n"
    )
