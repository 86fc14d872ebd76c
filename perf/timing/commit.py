"""Which code a result was made with, also in a copy of the checkout that has no `.git`."""

import contextlib
import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import tkernels

from .. import IS_INSTALLED, PerfError, documents

ROOT = Path(tkernels.__file__).parents[1]
STAMP = "commit.json"

_CODE = ("tkernels",) if IS_INSTALLED else ("tkernels", "perf", "autotune", "tools", "tests")
_PUBLISHED = "perf/results"  # left out, so that publishing a run is no change of code


@dataclass
class Stamp:
    """The commit of a copy without `.git`. It is valid while the files have this `fingerprint`."""

    FORMAT: ClassVar[str] = "tkernels commit stamp"
    VERSION: ClassVar[int] = 1

    commit: str
    fingerprint: str


def fingerprint(root: Path = ROOT) -> str:
    """A hash of the names and contents of the files that can change a result."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in _CODE for path in (root / folder).rglob("*")):
        name = path.relative_to(root)
        is_litter = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
        if path.is_file() and not is_litter and not name.is_relative_to(_PUBLISHED):
            digest.update(f"{name.as_posix()}\0".encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


def current(root: Path = ROOT) -> str:
    """COMMIT, COMMIT-dirty-FINGERPRINT or unknown-FINGERPRINT; installed, VERSION-FINGERPRINT.

    The commit is git's, or that of a stamp whose fingerprint matches, and is dirty if there were
    uncommitted changes. git does not ignore the stamp, so it travels with any copy of the tree.
    """
    if IS_INSTALLED:
        return f"{tkernels.__version__}-{fingerprint(root)}"
    return _from_git(root) or _from_stamp(root) or f"unknown-{fingerprint(root)}"


def write_stamp(root: Path = ROOT) -> Stamp:
    if (commit := _from_git(root)) is None:
        raise PerfError(f"{root} is not a git checkout: stamp it before it is copied")
    stamp = Stamp(commit, fingerprint(root))
    documents.save(root / STAMP, stamp)
    return stamp


def _from_git(root: Path) -> str | None:
    def git(*arguments: str) -> str:
        # Without --git-dir, a copy that lies inside another repository would get that one's commit.
        command = ["git", "--git-dir", ".git", *arguments]
        return subprocess.check_output(
            command, cwd=root, stderr=subprocess.DEVNULL, text=True, timeout=30
        ).strip()

    try:
        commit = git("rev-parse", "--short", "HEAD")
        changes = git("status", "--porcelain", "-uall", "--", *_CODE, f":!{_PUBLISHED}")
    except (OSError, subprocess.SubprocessError):
        return None
    return f"{commit}-dirty-{fingerprint(root)}" if changes else commit


def _from_stamp(root: Path) -> str | None:
    with contextlib.suppress(OSError, PerfError):
        stamp = documents.load(root / STAMP, Stamp)
        if stamp.fingerprint == fingerprint(root):
            return stamp.commit
    return None
