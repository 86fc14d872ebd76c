"""Each way to install gives a package that works away from the checkout.

The package goes into a folder of its own, and borrows torch from the running environment.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.thorough


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the files as they are now, with a table to ship."""
    pytest.importorskip("build")
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "tkernels", folder / "tkernels", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    (folder / "tkernels/tuning/tables/example.json").write_text("{}")
    git = ("git", "-c", "user.name=tkernels", "-c", "user.email=tests@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run(*git, *step, cwd=folder)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_installed_demo_runs(tmp_path, source, kind):
    requirement, site = f"git+file://{source}", tmp_path / "site"
    if kind != "git":
        run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=source)
        (requirement,) = (source / "dist").iterdir()
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)

    def files(package):
        found = [x for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc"]
        return {x.relative_to(package).as_posix() for x in found}

    installed = files(site / "tkernels")
    assert installed == files(source / "tkernels")
    assert {"py.typed", "tuning/tables/example.json"} <= installed
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(site / "bin/tkernels", "info", **elsewhere)
    demo = run(site / "bin/tkernels", "demo", "--images", "2", "--compiled", **elsewhere)
    assert "identical to the reference path" in demo
