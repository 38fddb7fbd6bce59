"""`fastopt.mapped`: arrays as .npy files in a folder. docs/state.md gives the format.

The index says which files count, and their shapes. Replacing it is what makes a change happen, so
a process that is killed leaves the folder as it was before that change, or as it is after it.
"""

import hashlib
import itertools
import json
import math
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fastopt import validation
from fastopt.formats.dtypes import BFLOAT16
from fastopt.system import pages, portable
from fastopt.system.atomic import FilePath, locked, replacing
from fastopt.system.locks import Lock

VERSION, INDEX, LOCK = 1, "fastopt.json", "fastopt.lock"
_FILE = re.compile(r"_[a-z0-9_.%~-]*\.npy")
_LONGEST_STEM = 150
_OPENING = npy.magic(1, 0)

Shape = tuple[int, ...]


def _stem(key: str) -> str:
    """A name of its own for any key, on any system: with no separator, capital or device name."""

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02x}" for byte in found[0].encode(errors="surrogatepass"))

    stem = "_" + re.sub(r"[^a-z0-9_/-]", escaped, key).replace("/", ".")
    if len(stem) <= _LONGEST_STEM:
        return stem
    return f"{stem[:100]}~{hashlib.sha256(stem.encode()).hexdigest()[:32]}"


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype("V2") if dtype == BFLOAT16 else dtype  # as `np.save` has it


def _header(shape: Shape, dtype: np.dtype, length: int) -> bytes:
    fields = {"descr": _stored(dtype).str, "fortran_order": False, "shape": shape}
    room = length - len(_OPENING) - 2
    return _OPENING + struct.pack("<H", room) + repr(fields).ljust(room - 1).encode() + b"\n"


def _write_header(path: Path, shape: Shape, dtype: np.dtype, length: int) -> None:
    with path.open("r+b") as file:
        file.write(_header(shape, dtype, length))


def _size(shape: Shape, dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _view(path: Path, start: int, shape: Shape, dtype: np.dtype, reserve: bool) -> np.ndarray:
    file = pages.MappedFile(path, start + _size(shape, dtype))
    if reserve or _size(shape, dtype) < pages.LARGE:
        file.reserve()
    return np.asarray(file)[start:].view(dtype).reshape(shape)


def _remove(path: Path) -> None:
    with suppress(OSError):  # it may be absent or held open; a later change tries again
        portable.remove_mapped(path)


class Folder:
    """An allocator whose arrays are files. Each is made when first asked for, and else reopened."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path).resolve()
        self._thread_lock, self._is_locked = Lock(), False
        self._arrays: dict[str, dict[str, Any]] = {}  # the index's, while locked
        self._undo: list[Callable[[], None]] | None = None  # while changing
        self._finish: list[Callable[[], None]] = []

    def __repr__(self) -> str:
        return f"fastopt.mapped({str(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.path,)

    def __call__(self, key: str, shape: Any, dtype: Any) -> np.ndarray:
        shape, dtype = tuple(validation.integer("shape", x, 0) for x in shape), np.dtype(dtype)
        if dtype.kind not in "biuf" and dtype != BFLOAT16:
            raise TypeError(f"a mapped array must hold real numbers, not {dtype}")
        with self.changing():
            if key not in self._arrays:
                return self._create(key, shape, dtype)
            return _view(*self._find(key, shape, dtype), shape, dtype, reserve=False)

    def successor(self, key: str, old: np.ndarray, shape: Shape) -> np.ndarray:
        """Zeros in a new file, which takes the place of `old`'s when the change ends."""
        path, _ = self._find(key, old.shape, old.dtype)
        used = portable.bytes_on_disk(path)
        pages.require_room(path, used * math.prod(shape) // max(old.size, 1))
        self._finish.append(partial(_remove, path))
        return self._create(key, shape, old.dtype, reserve=used >= old.nbytes)

    def refit(self, key: str, shape: Shape, dtype: np.dtype) -> None:
        """For an array that is out of use: a file of another form gives way to a new one."""
        with self.changing():
            entry = self._arrays.get(key)
            if entry and (entry["dtype"], tuple(entry["shape"])) != (dtype.name, shape):
                self._finish.append(partial(_remove, self.path / entry["file"]))
                self._create(key, shape, dtype)

    def grown(self, key: str, old: np.ndarray, shape: Shape) -> tuple[np.ndarray, int]:
        """`old` with more rows in the same file, and how many of them hold state already."""
        if tuple(self._arrays.get(key, {}).get("shape", ())) == shape:  # by another process
            return self(key, shape, old.dtype), shape[0]
        path, start = self._find(key, old.shape, old.dtype)
        is_dense = portable.bytes_on_disk(path) >= old.nbytes
        self._on_failure(partial(os.truncate, path, start + old.nbytes))
        # The file may be longer already, if a process was killed while it grew this.
        portable.zero_from(path, start + old.nbytes, start + _size(shape, old.dtype))
        self._arrays[key] = {**self._arrays[key], "shape": list(shape)}
        self._finish.append(partial(_write_header, path, shape, old.dtype, start))
        return _view(path, start, shape, old.dtype, reserve=is_dense), old.shape[0]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No other thread or process opens or changes the folder's arrays meanwhile."""
        with self._thread_lock:
            if self._is_locked:
                yield
                return
            self.path.mkdir(parents=True, exist_ok=True)
            with locked(self.path / LOCK):
                try:
                    self._arrays, self._is_locked = self._read_index(), True
                    yield
                finally:
                    self._is_locked = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """What is made or grown in this block counts from its end, and not at all if it raises."""
        with self.locked():
            if self._undo is not None:
                yield
                return
            before, self._undo, self._finish = dict(self._arrays), [], []
            try:
                yield
                if self._arrays != before:
                    self._write_index(self._arrays)
            except BaseException:
                self._arrays = before
                for undo in reversed(self._undo):
                    with suppress(OSError):
                        undo()
                raise
            finally:
                self._undo = None
            for finish in self._finish:
                finish()

    def _on_failure(self, undo: Callable[[], None]) -> None:
        assert self._undo is not None, "files change only inside `changing`"
        self._undo.append(undo)

    def _write_index(self, arrays: dict[str, Any]) -> None:
        with replacing(self.path / INDEX) as file:
            index = {"format": "fastopt-mapped", "version": VERSION, "arrays": arrays}
            file.write(json.dumps(index).encode())

    def _read_index(self) -> dict[str, dict[str, Any]]:
        path = self.path / INDEX
        if not path.exists():
            if stray := next((x for x in os.listdir(self.path) if _FILE.fullmatch(x)), None):
                raise ValueError(f"{self.path} has {stray}, but lacks the index {INDEX}")
            return {}
        try:
            index = json.loads(path.read_bytes())
            if index["format"] == "fastopt-mapped" and index["version"] != VERSION:
                raise NotImplementedError(index["version"])
            for entry in index["arrays"].values():
                if not _FILE.fullmatch(entry["file"]):
                    raise ValueError(f"it names {entry['file']!r}")
                entry["shape"], entry["dtype"] = list(entry["shape"]), str(entry["dtype"])
        except NotImplementedError as version:
            raise ValueError(f"{path} has version {version}, and needs a newer fastopt") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from None
        return index["arrays"]

    def _create(self, key: str, shape: Shape, dtype: np.dtype, reserve: bool = False) -> np.ndarray:
        if not (self.path / INDEX).exists():  # so that no file of ours is ever without one
            self._write_index({})
        for number in itertools.count():
            path = self.path / f"{_stem(key)}{f'~{number}' if number else ''}.npy"
            if path.name != self._arrays.get(key, {}).get("file"):
                _remove(path)  # one that the index lacks is left over from a change that failed
                if not os.path.lexists(path):
                    break
        # Headers differ in length, so that the arrays of one loop do not compete for cache sets.
        start = 2048 + 64 * (zlib.crc32(key.encode(errors="surrogatepass")) % 32)
        self._on_failure(partial(_remove, path))
        with path.open("xb") as file:
            file.write(_header(shape, dtype, start))
        portable.zero_from(path, start, start + _size(shape, dtype))
        self._arrays[key] = {"file": path.name, "dtype": dtype.name, "shape": list(shape)}
        return _view(path, start, shape, dtype, reserve)

    def _find(self, key: str, shape: Shape, dtype: np.dtype) -> tuple[Path, int]:
        """The file of an array that must have this form, and where its values start."""
        if (entry := self._arrays.get(key)) is None:
            raise ValueError(f"{self.path} no longer has {key}")
        path, found = self.path / entry["file"], (entry["dtype"], tuple(entry["shape"]))
        if found != (dtype.name, shape):
            raise ValueError(
                f"{path} holds {found[0]} of shape {found[1]}, but {key} needs {dtype} of shape "
                f"{shape}"
            )
        try:
            with path.open("rb") as file:
                npy.read_magic(file)
                own_shape, is_fortran, own_dtype = npy.read_array_header_1_0(file)
                start = file.tell()
        except FileNotFoundError:
            raise ValueError(f"{path} is missing, although {INDEX} lists it") from None
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        has_same_rows = len(own_shape) == len(shape) and own_shape[1:] == shape[1:]
        if is_fortran or own_dtype != _stored(dtype) or not has_same_rows or own_shape > shape:
            raise ValueError(f"{path} is not the array that {INDEX} lists")
        if path.stat().st_size < start + _size(shape, dtype):
            raise ValueError(f"{path} is truncated")
        if own_shape != shape:  # a process was killed just after it grew this
            self._finish.append(partial(_write_header, path, shape, dtype, start))
        return path, start


def mapped(folder: FilePath) -> Folder:
    """For `allocate=`: keeps each state array and counter in a .npy file, made or reopened.

        opt = fastopt.Adagrad(table, allocate=fastopt.mapped("state"))

    Processes that map one folder share state and step counts, and a later one goes on from there.
    """
    return Folder(folder)
