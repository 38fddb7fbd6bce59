"""A folder with one ordinary checkpoint per rank, and an index that says what each one holds.

A save writes shards under new names and then replaces the index, so the folder always holds one
whole checkpoint. docs/sharding.md gives the format.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fastopt import validation
from fastopt.checkpoint import contents, tensorfile
from fastopt.formats.dtypes import BLOCK
from fastopt.formats.int8 import scale_name
from fastopt.optim import files, snapshot
from fastopt.optim.owned import OwningEngine
from fastopt.system.atomic import FilePath
from fastopt.system.interrupts import uninterrupted

from .agreement import on_all_ranks, require_equal
from .lanes import WHOLE
from .partition import Partition

KIND, VERSION, INDEX = "sharded", 1, "index.safetensors"
_SHARD = re.compile(r"shard-[0-9a-f]{16}-\d+\.safetensors")


def _forms(engine: OwningEngine, partition: Partition) -> dict[str, Any]:
    named = zip(engine.structure.names, partition.forms, strict=True)
    return {name: [dtype.name, list(shape)] for name, (shape, dtype) in named}


def _held(engine: OwningEngine, partition: Partition) -> dict[str, range]:
    return dict(zip(engine.structure.names, partition.own, strict=True))


def save(comm: MPI.Intracomm, engine: OwningEngine, partition: Partition, path: FilePath) -> None:
    token = comm.bcast(os.urandom(8).hex())
    name = f"shard-{token}-{comm.rank}.safetensors"
    held = {key: [x.start, x.stop] for key, x in _held(engine, partition).items() if x}

    def write_shard() -> tuple[str, dict[str, Any]]:
        Path(path).mkdir(exist_ok=True)
        files.save(engine, Path(path, name), shard=name)
        return name, held

    def write_index() -> None:
        if missing := [shard for shard in shards if not Path(path, shard).is_file()]:
            raise FileNotFoundError(f"{path} lacks {missing[0]}: all ranks must share the folder")
        index = {"version": VERSION, "parameters": _forms(engine, partition), "shards": shards}
        tensorfile.write(Path(path, INDEX), KIND, index, {})
        for old in Path(path).iterdir():
            if _SHARD.fullmatch(old.name) and old.name not in shards:
                with suppress(OSError):  # the next save tries again
                    old.unlink()

    try:
        shards = dict(on_all_ranks(comm, write_shard))
    except Exception:
        with suppress(OSError, TypeError):
            Path(path, name).unlink()
        raise
    on_all_ranks(comm, write_index if comm.rank == 0 else lambda: None)


def _part(key: str, array: np.ndarray, elements: range, shape: tuple[int, ...]) -> np.ndarray:
    """What belongs to some elements of a piece, in one of its arrays. `shape` is a piece's."""
    unit = BLOCK if key.endswith(scale_name("")) else math.prod(shape[1:])
    cut = slice(-(-elements.start // unit), -(-elements.stop // unit))
    return array[:, cut] if key == "history" else array[cut]


def _emptied(key: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """One of a whole tensor's arrays, as a rank has it whose piece of that tensor is empty."""
    others = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, 0)}
    return np.empty((0,) if key.endswith(scale_name("")) else others.get(key, shape), array.dtype)


class _Reader:
    """Puts this rank's share together from the shards that overlap it."""

    def __init__(self, path: FilePath, forms: Mapping[str, Any], own: Mapping[str, range]) -> None:
        index = tensorfile.TensorFile(Path(path, INDEX), KIND).values
        if index.get("version") != VERSION:
            raise ValueError(f"it has version {index.get('version')}, and needs a newer fastopt")
        validation.same_names("the saved set of weights", index["parameters"], forms)
        for name, form in forms.items():
            if index["parameters"][name] != form:
                saved = index["parameters"][name]
                raise ValueError(f"the saved parameter {name!r} is {saved}, but needs {form}")
        self._own, self._held = own, index["shards"]
        self.names = list(self._held)
        needed = [x for x in self._held if any(self._overlap(x, name) for name in self._held[x])]
        # Every shard has the counters and the options, which a rank with no share needs too.
        self._shards = {shard: self._open(path, shard) for shard in needed or self.names[:1]}

    @staticmethod
    def _open(path: FilePath, shard: str) -> tuple[dict[str, Any], dict[str, Any]]:
        if not _SHARD.fullmatch(shard):
            raise ValueError(f"its index names {shard!r}, which is no shard")
        file = tensorfile.TensorFile(Path(path, shard), contents.KIND)
        if file.values.get("shard") != shard:
            raise ValueError(f"{shard} was written under another name")
        return contents.read(file)

    def _overlap(self, shard: str, name: str) -> range:
        """Counted from the start of the shard's piece."""
        (start, stop), own = self._held[shard].get(name, (0, 0)), self._own[name]
        return range(max(own.start, start) - start, min(own.stop, stop) - start) or range(0)

    def _joined(self, name: str, key: str, shape: tuple[int, ...], is_whole: bool) -> np.ndarray:
        arrays = {
            shard: weights[name] if key == "weights" else saved["state"][name][key]
            for shard, (saved, weights) in self._shards.items()
        }
        if is_whole:
            owned = [array for shard, array in arrays.items() if self._overlap(shard, name)]
            return owned[0] if owned else _emptied(key, next(iter(arrays.values())), shape)
        parts = [_part(key, x, self._overlap(shard, name), shape) for shard, x in arrays.items()]
        parts = [part for part in parts if part.size] or parts[:1]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=int(key == "history"))

    def read(self, partition: Partition) -> tuple[dict[str, Any], dict[str, Any]]:
        """A state dict and the weights, as if this rank had saved them."""
        (saved, _), state, weights = next(iter(self._shards.values())), {}, {}
        for name, shape, unit in zip(self._own, partition.shapes, partition.units, strict=True):
            weights[name] = self._joined(name, "weights", shape, unit == WHOLE)
            state[name] = {
                key: self._joined(name, key, shape, unit == WHOLE) if hasattr(x, "dtype") else x
                for key, x in saved["state"][name].items()
                if key != "block_order"  # every piece is in C order
            }
        return {**saved, "state": state}, weights


@tensorfile.unmapping_on_error()
def load(comm: MPI.Intracomm, engine: OwningEngine, partition: Partition, path: FilePath) -> None:
    restores: list[Callable[[], None]] = []

    def read() -> dict[str, Any]:
        try:
            reader = _Reader(path, _forms(engine, partition), _held(engine, partition))
            restores.append(snapshot.validate(engine, *reader.read(partition)))
        except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
            raise ValueError(f"{path} cannot be loaded here: {error}") from error
        return {"the checkpoint that they found": reader.names}

    with uninterrupted(), partition.editing(partition.weights()) as engine.sources:
        require_equal(on_all_ranks(comm, read))
        restores[0]()
