"""The working folder, which holds the progress and every stage's files, and its archive."""

import contextlib
import fcntl
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from perf import PerfError, documents
from tkernels.tuning import files
from tools.gpu import UsageError
from tools.gpu.progress import FILE, Progress

ARCHIVE = "results.tar.gz"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the working folder. One with other contents is refused, since `restore` may empty it."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("[!.]*")) and not (folder / FILE).exists():
        raise UsageError(f"{folder} holds other files, and no {FILE}: name an empty folder")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another call is working in {folder}") from None
        yield
    finally:
        os.close(descriptor)


def restore(folder: Path, archives: Sequence[Path], fresh: Progress) -> Progress:
    """Fill `folder` with the furthest progress that counts: its own, an archive's, or `fresh`."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = {folder: folder}
        for number, archive in enumerate(archives):
            sources[archive] = _unpack(archive, Path(scratch, str(number)))
        found = {path: _counting(path, name, fresh) for name, path in sources.items()}
        counting = {path: progress for path, progress in found.items() if progress}
        best = max(counting, key=lambda path: counting[path].seconds, default=None)
        if best != folder:
            # Until the last step, a kill leaves a folder in which nothing is said to be done.
            documents.save(folder / FILE, fresh)
            for path in _files(folder):
                if path != folder / FILE:
                    path.unlink()
            if best is not None:
                shutil.copytree(best, folder, dirs_exist_ok=True, ignore=lambda *_: [FILE])
    progress = fresh if best is None else counting[best]
    documents.save(folder / FILE, progress)
    return progress


def pack(folder: Path, archive: Path) -> None:
    """Archive the folder.

    A stage may be writing to it, and a kill leaves the last archive whole.
    """
    with (
        files.replacing(archive) as draft,
        tarfile.open(fileobj=draft, mode="w:gz", compresslevel=6) as packed,
    ):
        for path in _files(folder):
            with contextlib.suppress(FileNotFoundError):
                member = packed.gettarinfo(path, f"./{path.relative_to(folder)}")
                data = path.read_bytes()
                member.size = len(data)  # it may have grown since
                packed.addfile(member, io.BytesIO(data))


def copy_newer(source: Path, target: Path, patterns: Sequence[str]) -> None:
    for path in _files(source):
        name = path.relative_to(source)
        copy = target / name
        is_newer = not copy.exists() or copy.stat().st_mtime < path.stat().st_mtime
        if is_newer and any(map(name.match, patterns)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)


def _files(folder: Path) -> list[Path]:
    """The files in `folder`, without drafts, whose names start with a dot."""
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


def _counting(path: Path, name: Path, fresh: Progress) -> Progress | None:
    if not (path / FILE).exists():
        return None
    try:
        progress = documents.load(path / FILE, Progress)
    except PerfError as error:
        print(f"Not carrying on from {name}: {error}")
        return None
    if progress.fingerprint != fresh.fingerprint:
        print(f"Not carrying on from {name}: it was made with other code, at {progress.commit}")
    elif progress.machine != fresh.machine:
        print(f"Not carrying on from {name}: it was made on {progress.machine}")
    else:
        return progress
    return None


def _unpack(archive: Path, folder: Path) -> Path:
    """Extract plain files only. `extractall` has no filter for that before Python 3.11.4."""
    try:
        with tarfile.open(archive) as packed:
            for member in packed:
                path = (folder / member.name).resolve()
                if not path.is_relative_to(folder.resolve()):
                    raise tarfile.ReadError(f"it holds {member.name}")
                if member.isfile() and (file := packed.extractfile(member)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(file.read())
    except (tarfile.TarError, EOFError, zlib.error) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UsageError(f"{archive} is not an archive of results: {reason}") from None
    return folder
