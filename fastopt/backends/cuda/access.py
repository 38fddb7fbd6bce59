"""Loads and stores at raw addresses: a few instructions on a GPU, NumPy views in the simulator."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types

from fastopt.arrays.memory import array_at
from fastopt.backends.numba.primitives import WORD, as_words, on_words, primitive, scalar

from .packs import Pack, pack_class, pack_type

# Where a pack lies in its arrays: its first element, the step between its elements, how many of
# them exist, and whether it is whole, unbroken and aligned, so that wide accesses can move it.
Place = tuple[int, int, int, bool]
ALIGNMENT = 16  # bytes: the widest access

_INT32 = ir.IntType(32)
_GLOBAL = 1  # the address space of device memory
_atomic = threading.Lock()


def _pointer(builder: Any, address: Any, kind: Any, index: Any = None) -> Any:
    pointer = builder.inttoptr(address, kind.as_pointer(_GLOBAL))
    return pointer if index is None else builder.gep(pointer, [index])


def _emit_word(builder: Any, address: Any, index: Any) -> Any:
    value = builder.load(_pointer(builder, address, WORD, index))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@primitive(lambda address, index: types.int64, on_words(_emit_word))
def word(address: int, index: int) -> int:
    """One of the int64 at `address`, which must not change while the kernel runs."""
    return ctypes.c_int64.from_address(int(address + 8 * index)).value


def _atomic_operation(name: str, combine: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def emit(builder: Any, address: Any, value: Any) -> Any:
        return builder.atomic_rmw(name, _pointer(builder, address, WORD), value, "monotonic")

    def operate(address: int, value: int) -> int:
        with _atomic:
            target = ctypes.c_int64.from_address(int(address))
            old, target.value = target.value, combine(target.value, value)
        return old

    return primitive(lambda address, value: types.int64, on_words(emit))(operate)


# Each changes the int64 at an address, and returns what it was.
atomic_add = _atomic_operation("add", lambda old, value: old + value)
atomic_max = _atomic_operation("max", max)
atomic_swap = _atomic_operation("xchg", lambda old, value: value)


class Access(NamedTuple):
    """For arrays of one type. Narrow codes come as int32, and a pack's missing elements as 0."""

    load: Callable[[int, Place], Pack]
    store: Callable[[int, Place, Pack], None]
    load_one: Callable[[int, int], Any]
    store_one: Callable[[int, int, Any], None]


class _Emitter:
    """The LLVM code of one `Access`."""

    def __init__(self, stored: np.dtype, width: int) -> None:
        self.bits, self.width = 8 * stored.itemsize, width
        self.is_code = self.bits < 32
        self.element = types.int32 if self.is_code else numba.from_dtype(stored)
        self.pack = pack_type(self.element, width)
        self.cell = ir.IntType(self.bits)
        self.unit = ir.IntType(max(self.bits, 32))  # what vectors are made of
        self.per_unit = self.unit.width // self.bits
        self.alignment = min(ALIGNMENT, width * stored.itemsize)
        self.vector = ir.VectorType(self.unit, max(8 * self.alignment // self.unit.width, 1))

    def _place(self, context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, ...]:
        *numbers, is_wide = (builder.extract_value(args[1], i) for i in range(4))
        first, step, count = as_words(context, builder, signature.args[1][:3], numbers)
        return _pointer(builder, args[0], self.cell, first), step, count, is_wide

    def _vectors(self, builder: Any, start: Any) -> list[Any]:
        first = builder.bitcast(start, self.vector.as_pointer(_GLOBAL))
        count = self.width // self.per_unit // self.vector.count
        return [builder.gep(first, [WORD(i)]) for i in range(count)]

    def _present(self, builder: Any, start: Any, step: Any, count: Any) -> Iterator[Any]:
        """Each element's address. The loop's body is emitted to run only if that one exists."""
        for i in range(self.width):
            with builder.if_then(builder.icmp_signed(">", count, WORD(i))):
                yield builder.gep(start, [builder.mul(step, WORD(i))])

    def load(self, context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, step, count, is_wide = self._place(context, builder, signature, args)
        with builder.goto_entry_block():
            cells = [builder.alloca(self.cell) for _ in range(self.width)]
        with builder.if_else(is_wide) as (wide, narrow):
            with wide:
                pointers = self._vectors(builder, start)
                vectors = [builder.load(x, align=self.alignment) for x in pointers]
                for i, cell in enumerate(cells):
                    vector, position = divmod(i // self.per_unit, self.vector.count)
                    unit = builder.extract_element(vectors[vector], _INT32(position))
                    shifted = builder.lshr(unit, self.unit(i % self.per_unit * self.bits))
                    builder.store(builder.trunc(shifted, self.cell), cell)
            with narrow:
                for cell in cells:
                    builder.store(self.cell(0), cell)
                for i, pointer in enumerate(self._present(builder, start, step, count)):
                    builder.store(builder.load(pointer), cells[i])
        widen = builder.zext if self.is_code else builder.bitcast
        values = [widen(builder.load(x), context.get_value_type(self.element)) for x in cells]
        return context.make_tuple(builder, self.pack, values)

    def store(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, step, count, is_wide = self._place(context, builder, signature, args)
        # A lone value stands for a whole pack.
        narrow_to, kind = builder.trunc if self.is_code else builder.bitcast, signature.args[2]
        values = (builder.extract_value(args[2], i % len(kind)) for i in range(self.width))
        values = (context.cast(builder, x, kind.dtype, self.element) for x in values)
        cells = [narrow_to(x, self.cell) for x in values]
        with builder.if_else(is_wide) as (wide, narrow):
            with wide:
                remaining = iter(cells)
                for pointer in self._vectors(builder, start):
                    vector = self.vector(ir.Undefined)
                    for position in range(self.vector.count):
                        unit = self.unit(0)
                        for shift in range(0, self.unit.width, self.bits):
                            part = builder.zext(next(remaining), self.unit)
                            unit = builder.or_(unit, builder.shl(part, self.unit(shift)))
                        vector = builder.insert_element(vector, unit, _INT32(position))
                    builder.store(vector, pointer, align=self.alignment)
            with narrow:
                for i, pointer in enumerate(self._present(builder, start, step, count)):
                    builder.store(cells[i], pointer)


@cache
def access(dtype: np.dtype, width: int = 4) -> Access:
    emit, size, make_pack = _Emitter(dtype, width), dtype.itemsize, pack_class(width)
    stored = np.dtype(f"u{size}") if emit.is_code else dtype
    is_integer = stored.kind != "f"

    def cells(address: int, place: Place) -> np.ndarray:
        first, step, count, is_wide = place
        address, count = address + first * size, min(max(count, 0), width)
        if is_wide and (address % emit.alignment or step != 1 or count != width):
            raise RuntimeError("a GPU would fault on this wide access")
        return array_at(int(address), (count,), (step * size,), stored)

    @primitive(lambda address, place: emit.pack, emit.load)
    def load(address: int, place: Place) -> Pack:
        values = np.zeros(width, stored)
        found = cells(address, place)
        values[: found.size] = found
        return make_pack(*(values.tolist() if is_integer else values))

    @primitive(lambda address, place, pack: types.none, emit.store)
    def store(address: int, place: Place, pack: Pack) -> None:
        target = cells(address, place)
        target[...] = np.array(pack[: target.size]).astype(stored)

    @scalar
    def load_one(address: int, index: int) -> Any:
        return load(address, (index, 1, 1, False))[0]

    @scalar
    def store_one(address: int, index: int, value: Any) -> None:
        store(address, (index, 1, 1, False), (value,))

    return Access(load, store, load_one, store_one)
