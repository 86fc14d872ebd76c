"""The commit that results carry, in a checkout and in a copy of it."""

import shutil
import subprocess

import pytest

from perf import PerfError
from perf.timing import commit

pytestmark = pytest.mark.skipif(shutil.which("git") is None, reason="needs git")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=tkernels", "-c", "user.email=tests@example.invalid"]
    return subprocess.check_output([*command, *arguments], cwd=folder, text=True).strip()


def write(path, text="1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    write(folder / "tkernels/kernel.py")
    shutil.copy(commit.ROOT / ".gitignore", folder)
    for step in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(folder, *step)
    return folder


def copy_of(checkout, target):
    """The files that git does not ignore."""
    for name in git(checkout, "ls-files", "--cached", "--others", "--exclude-standard").split():
        write(target / name, (checkout / name).read_text())
    return target


def test_a_stamp_travels_with_the_files(checkout, tmp_path):
    commit.write_stamp(checkout)
    copy = copy_of(checkout, tmp_path / "copy")
    for name in ("tkernels/__pycache__/kernel.pyc", "perf/results/new.json", "docs/page.md"):
        write(copy / name)
    head = git(checkout, "rev-parse", "--short", "HEAD")
    assert commit.current(copy) == commit.current(checkout) == head


@pytest.mark.parametrize("name", ["tkernels/kernel.py", "tkernels/new.py", "tests/test_new.py"])
def test_changed_code_is_never_given_the_commit(checkout, tmp_path, name):
    head = commit.write_stamp(checkout).commit
    write(checkout / name, "2")
    fingerprint = commit.fingerprint(checkout)
    assert commit.current(checkout) == f"{head}-dirty-{fingerprint}"
    assert commit.current(copy_of(checkout, tmp_path / "copy")) == f"unknown-{fingerprint}"


def test_a_copy_inside_another_repository_does_not_take_its_commit(checkout):
    copy = copy_of(checkout, checkout / "build")
    assert commit.current(copy).startswith("unknown-")
    with pytest.raises(PerfError, match="is not a git checkout"):
        commit.write_stamp(copy)


def test_a_damaged_stamp_is_passed_over(tmp_path):
    write(tmp_path / commit.STAMP, "{")
    assert commit.current(tmp_path).startswith("unknown-")
