"""Replaces a file all at once or not at all, and lets processes take turns at a folder."""

import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from . import portable

FilePath = str | os.PathLike[str]

ABANDONED_AFTER = 3600  # seconds without a write


def _remove_abandoned(folder: Path, stem: str) -> None:
    """A killed writer leaves its partial file behind. A recent one may be a live writer's."""
    for partial in folder.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                partial.unlink()


def require_replaceable(path: FilePath) -> Path:
    """The file that `path` leads to, through any links."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists, and is not a regular file")
    return target


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = require_replaceable(path)
    stem = f".{target.name[:50]}"  # room for the suffix, whatever the encoding
    _remove_abandoned(target.parent, stem)
    partial = target.with_name(f"{stem}.{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        portable.when_unshared(lambda: partial.replace(target))
    finally:
        partial.unlink(missing_ok=True)
    portable.sync_folder(target.parent)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no one else has locked the file. The system frees the lock of a killed process."""
    with path.open("ab") as file:
        portable.lock(file)
        try:
            yield
        finally:  # closing the file would not unlock it while a forked child has it open too
            portable.unlock(file)
