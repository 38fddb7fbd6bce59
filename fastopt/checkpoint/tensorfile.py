"""One checksummed safetensors file of plain values and arrays. See docs/checkpoints.md.

Arrays pass through in pieces, so that neither direction holds a second copy of one. The
safetensors package cannot do that: it wants whole contiguous host arrays, and returns copies.
"""

import json
import math
import mmap
import os
import struct
import sys
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fastopt.arrays.layout import cuts
from fastopt.arrays.memory import Array, memory_of
from fastopt.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8_CODES, LOW_BITS
from fastopt.system import pages, portable
from fastopt.system.atomic import FilePath, replacing

VERSION = 1
PIECE_BYTES = 2**22

_DTYPES: dict[str, np.dtype] = {
    "F64": FLOAT64, "F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16,
    "I64": np.dtype(np.int64), "I16": LOW_BITS, "U8": INT8_CODES,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_OPENING = b'{"__metadata__":{"format":"fastopt"'


def _bytes(piece: np.ndarray) -> memoryview:
    if not piece.flags.c_contiguous:
        piece = piece.copy("K")  # gather it in long runs, so that it is transposed within the cache
    return np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data


def _hex(checksum: int) -> str:
    return f"{checksum:08x}"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _header(kind: str, values: Any, arrays: Mapping[str, Array], crcs: dict[str, int]) -> bytes:
    """Its length does not depend on the checksums."""
    listed, placed, start = {}, {}, 0
    for name, array in arrays.items():
        form, end = {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape}, start + array.nbytes
        listed[name] = {**form, "crc32": _hex(crcs[name])}
        placed[name], start = {**form, "data_offsets": (start, end)}, end
    manifest = _json({"kind": kind, "values": values, "tensors": listed})
    metadata = {
        "format": "fastopt",
        "version": str(VERSION),
        "manifest": manifest,
        "manifest_crc32": _hex(zlib.crc32(manifest.encode())),
    }
    text = _json({"__metadata__": metadata, **placed}).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def write(path: FilePath, kind: str, values: Any, arrays: Mapping[str, Array]) -> None:
    """Write JSON values and arrays of any layout, in any memory. A failure leaves `path` as it was.

    Arrays are visited widest dtype first, which aligns them all, and otherwise in the order given.
    """
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    crcs = dict.fromkeys(arrays, 0)
    with replacing(path) as file:
        start = file.write(_header(kind, values, arrays, crcs))
        file.truncate(start + sum(array.nbytes for array in arrays.values()))
        try:  # what a load would refuse must not take a good file's place
            safe_open(file.name, "np")
        except SafetensorError as error:
            raise ValueError(
                f"{path} was not written: its names must be Unicode text, and with the rest of "
                f"the header take under 100 MB ({error})"
            ) from None
        for name, array in arrays.items():
            for cut in cuts(array, PIECE_BYTES):
                data = _bytes(memory_of(array).take(array, cut))
                crcs[name] = zlib.crc32(data, crcs[name])
                file.write(data)
        file.seek(0)
        file.write(_header(kind, values, arrays, crcs))


@contextmanager
def unmapping_on_error() -> Iterator[None]:
    """Decorates a function that reads a `TensorFile`. The locals in an error's traceback would
    keep the file mapped, and Windows would then refuse to save over it."""
    callers = sys.exception()
    try:
        yield
    except Exception as raised:
        error: BaseException | None = raised
        while error is not None and error is not callers:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        raise


class TensorFile:
    """A file that `write` wrote, with every checksum verified. Any fault is a ValueError.

    `values` are the plain values. `arrays` are read-only views of the file, by name.
    """

    def __init__(self, path: FilePath, kind: str) -> None:
        self._path = path
        metadata, forms = portable.when_unshared(self._open)
        manifest = self._manifest(metadata)
        if manifest["kind"] != kind:
            raise self._fault(f"holds a checkpoint of kind {manifest['kind']!r}, not {kind!r}")
        self.values = manifest["values"]
        self.arrays = self._views(forms)
        found = {
            name: {"dtype": dtype, "shape": shape, "crc32": self._checksum(self.arrays[name])}
            for name, (dtype, shape) in forms.items()
        }
        for name in (*found, *manifest["tensors"]):
            if found.get(name) != manifest["tensors"].get(name):
                raise self._fault(f"is damaged: {name} does not match its checksum, type or shape")

    def copy(self, target: Array, source: np.ndarray) -> None:
        """`target[...] = source`, without gathering the file's pages in this process's memory."""
        for cut in cuts(source, PIECE_BYTES):
            memory_of(target).put(target, cut, source[cut])
            self._release(source.nbytes)

    def _fault(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} {cause}")

    def _open(self) -> tuple[dict[str, str], dict[str, tuple[str, list[int]]]]:
        """The metadata, and each tensor's dtype and shape in the order of the file."""
        with open(self._path, "rb") as file:
            opening = file.read(_LENGTH.size + len(_OPENING))[_LENGTH.size :]
            try:
                with safe_open(self._path, "np") as parsed:
                    metadata = parsed.metadata() or {}
                    tensors = ((name, parsed.get_slice(name)) for name in parsed.offset_keys())
                    forms = {name: (x.get_dtype(), x.get_shape()) for name, x in tensors}
            except SafetensorError as error:
                ours = _OPENING.startswith(opening)
                cause = "is truncated or damaged" if ours else "is not a safetensors file"
                raise self._fault(f"{cause} ({error})") from None
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):
                return self._open()  # a save replaced it between the two opens
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._touched = 0
        return metadata, forms

    def _manifest(self, metadata: Mapping[str, str]) -> dict[str, Any]:
        version, text = metadata.get("version"), metadata.get("manifest", "")
        if metadata.get("format") != "fastopt":
            raise self._fault("is a safetensors file, but not a fastopt checkpoint")
        if version != str(VERSION):
            raise self._fault(
                f"has format version {version}, but this fastopt reads version {VERSION}: "
                f"it needs a newer fastopt"
            )
        if _hex(zlib.crc32(text.encode())) != metadata.get("manifest_crc32"):
            raise self._fault("is damaged: its manifest does not match its checksum")
        try:
            manifest = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._fault(f"is damaged: its manifest is not JSON ({error})") from None
        match manifest:
            case {"kind": str(), "values": dict(), "tensors": dict()}:
                return manifest
        raise self._fault("is damaged: its manifest lacks kind, values or tensors")

    def _views(self, forms: Mapping[str, tuple[str, list[int]]]) -> dict[str, np.ndarray]:
        """The parser has checked that the tensors fill the file, with no gap."""
        views, start = {}, _LENGTH.size + _LENGTH.unpack_from(self._map)[0]
        for name, (dtype, shape) in forms.items():
            try:
                flat = np.frombuffer(self._map, _DTYPES[dtype], math.prod(shape), start)
                views[name], start = flat.reshape(shape), start + flat.nbytes
            except (KeyError, ValueError):
                raise self._fault(f"is damaged: {name} is {dtype} of shape {shape}") from None
        return views

    def _checksum(self, array: np.ndarray) -> str:
        checksum = 0
        for cut in cuts(array, PIECE_BYTES):
            checksum = zlib.crc32(_bytes(array[cut]), checksum)
            self._release(array.nbytes)
        return _hex(checksum)

    def _release(self, nbytes: int) -> None:
        """Unmap the pages read so far, once they amount to a piece."""
        self._touched += nbytes
        if self._touched >= PIECE_BYTES:
            pages.advise(np.frombuffer(self._map, np.uint8), portable.Advice.DONTNEED)
            self._touched = 0
