"""What CPU kernels need beyond Numba's Python: raw memory, calls by address, atomics.

Addresses are int64. So are the arguments and result of every function that is called by address,
to which a record is passed as its address.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from .primitives import WORD, emit_address, on_words, primitive

_INT32, _BYTE, _VOID = ir.IntType(32), ir.IntType(8), ir.VoidType()
INLINED: Any = {"error_model": "numpy", "forceinline": True, "_nrt": False}


def inlined[F: Callable[..., Any]](function: F) -> F:
    """A part of a CPU kernel."""
    return register_jitable(**INLINED)(function)


def _instruction(typer: Callable[..., Any]) -> Callable[[Any], Any]:
    """A primitive on words that only compiled code calls. The decorated function emits it."""
    return lambda emit: primitive(typer, on_words(emit))(emit)


def _call_named(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [x.type for x in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def libc(name: str, arity: int, result: Any = types.int32) -> Callable[..., int]:
    """A function of libc or of the interpreter, whose arguments are integers and pointers."""
    return types.ExternalFunction(name, result(*[types.int64] * arity))


@primitive(lambda address, dtype: types.CPointer(dtype.dtype), emit_address)
def pointer(address: int, dtype: Any) -> Any:
    """To the numbers at an address."""


def _emit_stack(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(_BYTE, signature.args[0].literal_value))
    memory.align = 64
    return builder.ptrtoint(memory, WORD)


@primitive(lambda nbytes: types.int64 if isinstance(nbytes, types.Literal) else None, _emit_stack)
def stack(nbytes: int) -> Any:
    """The address of a constant number of bytes, uninitialised and aligned to a cache line."""


@primitive(lambda a, b: a, lambda context, builder, _, args: builder.fadd(*args, flags=["reassoc"]))
def add_in_any_order(total: float, term: float) -> Any:
    """Lets a sum be vectorised. Its order is then fixed by the compiler, not by the threads."""


def _emit_disguise(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bits = ir.IntType(signature.return_type.bitwidth)
    disguised = builder.or_(builder.bitcast(args[0], bits), builder.trunc(args[1], bits))
    return builder.bitcast(disguised, args[0].type)


@primitive(lambda x, zero: x, _emit_disguise)
def disguised(x: float, zero: int) -> Any:
    """x, by way of a `zero` that the compiler cannot see. Where a loop may store back what it has
    loaded, LLVM otherwise picks a masked store, which AMD's AVX2 takes twenty cycles for."""


@_instruction(lambda: types.none)
def use_widest_vectors(builder: Any) -> None:
    """Have the calling function use all of AVX-512's width, where LLVM prefers half on Intel."""
    attributes = builder.function.attributes
    if "alwaysinline" not in attributes:  # such a function is vectorised before it is inlined
        attributes.add("noinline")  # in its C wrapper, a kernel would lose the setting
    set.add(attributes, '"prefer-vector-width"="512"')  # which llvmlite has no name for


@_instruction(lambda address, a, b=0, c=0, d=0, e=0, f=0: types.int64)
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    function = ir.FunctionType(WORD, [WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@_instruction(lambda address: types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, WORD.as_pointer()), "seq_cst", 8)


@_instruction(lambda address, x: types.int64)
def atomic_add(builder: Any, address: Any, x: Any) -> Any:
    """Returns the word's old value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, WORD.as_pointer()), x, "seq_cst")


@_instruction(lambda address: types.none)
def prefetch(builder: Any, address: Any) -> None:
    line = builder.inttoptr(address, _BYTE.as_pointer())
    for_writing, keep, data = _INT32(1), _INT32(3), _INT32(1)
    _call_named(builder, "llvm.prefetch.p0", _VOID, line, for_writing, keep, data)


@_instruction(lambda mode=0: types.int64)
def set_float_mode(builder: Any, mode: Any = None) -> Any:
    """Returns the old mode. On other processors than these two it does nothing.

    With no `mode` it sets the kernels' own: round to nearest, mask exceptions, and flush subnormals
    to zero, which would otherwise slow a step severalfold once moments have decayed.
    """
    if builder.module.triple.startswith(("aarch64", "arm64")):
        old = _call_named(builder, "llvm.aarch64.get.fpcr", WORD)
        _call_named(builder, "llvm.aarch64.set.fpcr", _VOID, mode or WORD(1 << 24))
        return old
    if not builder.module.triple.startswith("x86_64"):
        return WORD(0)
    slot = cgutils.alloca_once(builder, _INT32)
    _call_named(builder, "llvm.x86.sse.stmxcsr", _VOID, slot)
    old = builder.zext(builder.load(slot), WORD)
    builder.store(builder.trunc(mode or WORD(0x9FC0), _INT32), slot)
    _call_named(builder, "llvm.x86.sse.ldmxcsr", _VOID, slot)
    return old
