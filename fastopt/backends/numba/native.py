"""What CPU kernels need beyond Numba's Python: raw memory, calls by address, atomics.

Addresses are int64. So are the arguments and result of every function that is called by address.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import register_jitable

from .primitives import F

_WORD, _INT32, _BYTE, _VOID = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.VoidType()
_ORDER = "seq_cst"
INLINED: Any = {"error_model": "numpy", "forceinline": True, "_nrt": False}

intrinsic: Any = extending.intrinsic  # whose stubs would have callers pass the typing context


def inlined(function: F) -> F:
    """A part of a CPU kernel."""
    return register_jitable(**INLINED)(function)


def _call_named(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [x.type for x in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


@intrinsic
def record(typing: Any, address: Any, dtype: Any) -> Any:
    """The record of a structured dtype that lies at an address."""
    return dtype.dtype(types.int64, dtype), _emit_address


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    return types.CPointer(dtype.dtype)(types.int64, dtype), _emit_address


@intrinsic
def address_of(typing: Any, item: Any) -> Any:
    """Of a record."""
    return types.int64(item), lambda context, builder, _, args: builder.ptrtoint(args[0], _WORD)


@intrinsic(prefer_literal=True)
def stack(typing: Any, nbytes: Any) -> Any:
    """The address of a constant number of bytes, uninitialised and aligned to a cache line."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(_BYTE, nbytes.literal_value))
        memory.align = 64
        return builder.ptrtoint(memory, _WORD)

    return types.int64(nbytes), emit


def _words(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    pairs = zip(cgutils.unpack_tuple(builder, values, len(kinds)), kinds, strict=True)
    return [context.cast(builder, value, kind, types.int64) for value, kind in pairs]


@intrinsic
def call(typing: Any, address: Any, *arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = _words(context, builder, arguments, args[1])
        function = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(builder.inttoptr(args[0], function.as_pointer()), words)

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), emit


def libc(name: str, arity: int, result: Any = types.int32) -> Callable[..., int]:
    """A function of libc or of the interpreter, whose arguments are integers and pointers."""
    return types.ExternalFunction(name, result(*[types.int64] * arity))


@intrinsic
def add_in_any_order(typing: Any, total: Any, term: Any) -> Any:
    """Lets a sum be vectorised. Its order is then fixed by the compiler, not by the threads."""
    return total(total, total), lambda context, builder, _, args: builder.fadd(
        *args, flags=["reassoc"]
    )


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


@intrinsic
def atomic_load(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_word_at(builder, args[0]), _ORDER, 8)

    return types.int64(types.int64), emit


@intrinsic
def atomic_add(typing: Any, address: Any, x: Any) -> Any:
    """Returns the word's old value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _word_at(builder, args[0]), args[1], _ORDER)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.inttoptr(args[0], _BYTE.as_pointer())
        for_writing, keep, data = _INT32(1), _INT32(3), _INT32(1)
        _call_named(builder, "llvm.prefetch.p0", _VOID, line, for_writing, keep, data)

    return types.none(types.int64), emit


def _swap_float_mode(builder: Any, mode: Any = None) -> Any:
    """Sets `mode`, or else the kernels' own. On other processors than these two it does nothing."""
    if builder.module.triple.startswith(("aarch64", "arm64")):
        old = _call_named(builder, "llvm.aarch64.get.fpcr", _WORD)
        _call_named(builder, "llvm.aarch64.set.fpcr", _VOID, mode or _WORD(1 << 24))
        return old
    if not builder.module.triple.startswith("x86_64"):
        return _WORD(0)
    slot = cgutils.alloca_once(builder, _INT32)
    _call_named(builder, "llvm.x86.sse.stmxcsr", _VOID, slot)
    old = builder.zext(builder.load(slot), _WORD)
    builder.store(builder.trunc(mode or _WORD(0x9FC0), _INT32), slot)
    _call_named(builder, "llvm.x86.sse.ldmxcsr", _VOID, slot)
    return old


@intrinsic
def enter_kernel_mode(typing: Any) -> Any:
    """Round to nearest, mask exceptions, and flush subnormals to zero, which would otherwise slow
    a step severalfold once moments have decayed. Returns the mode to restore."""
    return types.int64(), lambda context, builder, _, args: _swap_float_mode(builder)


@intrinsic
def restore_float_mode(typing: Any, mode: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: _swap_float_mode(
        builder, args[0]
    )
