"""The operations that scalar code is written in, where Python's own would widen, branch or wrap.

Each is a plain Python function, which the CUDA simulator runs, and a few LLVM instructions for the
CPU and CUDA. Integers are signed, since Numba turns a mix of signed and unsigned into a float.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, register_jitable, type_callable

from fastopt.arrays.memory import array_at

Real = Any  # a float32 or a float64
Emitter = Callable[[Any, ir.IRBuilder, Any, Any], ir.Value | None]

_FLOAT, _HALF, _INT16, _INT32 = ir.FloatType(), ir.HalfType(), ir.IntType(16), ir.IntType(32)
WORD = ir.IntType(64)


def scalar[F: Callable[..., Any]](function: F) -> F:
    """Let CPU and CUDA kernels call a function, which stays a plain one to Python."""
    return register_jitable(error_model="numpy", forceinline=True)(function)


def primitive[F: Callable[..., Any]](typer: Callable[..., Any], emit: Emitter) -> Callable[[F], F]:
    """In compiled code, the decorated function has the type `typer` gives and does `emit`."""

    def register(function: F) -> F:
        type_callable(function)(lambda context: typer)
        lower_builtin(function, types.VarArg(types.Any))(emit)
        return function

    return register


def as_words(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """Integers as int64, and records as their addresses."""
    return [
        builder.ptrtoint(value, WORD)
        if isinstance(kind, types.Record)
        else context.cast(builder, value, kind, types.int64)
        for value, kind in zip(values, kinds, strict=True)
    ]


def on_words(emit: Callable[..., Any]) -> Emitter:
    """An emitter from a function of the builder and the arguments, `as_words`."""
    return lambda context, builder, signature, args: emit(
        builder, *as_words(context, builder, signature.args, args)
    )


def emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, *index = as_words(context, builder, signature.args[::2], args[::2])
    start = builder.inttoptr(address, context.get_value_type(signature.return_type))
    return builder.gep(start, index) if index else start


@primitive(lambda address, dtype, index=0: dtype.dtype, emit_address)
def record(address: int, dtype: np.dtype, index: int = 0) -> Any:
    """One of the records of a structured dtype that lie at an address. Its fields can be set."""
    return array_at(int(address), (index + 1,), None, dtype)[index]


def _convert(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.cast(builder, args[-1], signature.args[-1], signature.return_type)


@primitive(lambda x: types.int32, _convert)
def i32(x: Any) -> int:
    """The low 32 bits of an integer, read as signed; or a float, rounded towards zero."""
    return (int(x) + 2**31) % 2**32 - 2**31


@primitive(lambda x: types.uint64, _convert)
def u64(x: Any) -> int:
    return int(x) % 2**64


@primitive(lambda x: types.float32, _convert)
def f32(x: Any) -> Real:
    return np.float32(x)


@primitive(lambda model, x: model, _convert)
def like(model: Real, x: Any) -> Real:
    """x in the type of `model`. A bare literal would make float32 arithmetic float64."""
    return type(model)(x)


def _emit_bits_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], _INT32)


@primitive(lambda x: types.int32 if x == types.float32 else None, _emit_bits_of)
def bits_of(x: Real) -> int:
    return int(np.float32(x).view(np.int32))


def _emit_float_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(context.cast(builder, args[0], signature.args[0], types.int32), _FLOAT)


@primitive(lambda bits: types.float32, _emit_float_of)
def float_of(bits: int) -> Real:
    """The float32 with these low 32 bits."""
    return np.int32(i32(bits)).view(np.float32)


def _emit_select(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.return_type
    a, b = (context.cast(builder, args[i], signature.args[i], kind) for i in (1, 2))
    return builder.select(args[0], a, b)


@primitive(lambda condition, a, b: types.unliteral(a), _emit_select)
def select(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b` with no branch, in the type of a."""
    return a if condition else type(a)(b)


def _emit_extreme(comparison: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.return_type
        pair = args[0], context.cast(builder, args[1], signature.args[1], kind)
        compare = context.get_function(comparison, types.boolean(kind, kind))
        return builder.select(compare(builder, pair), *pair)

    return emit


@primitive(lambda a, b: a, _emit_extreme(operator.gt))
def maximum(a: Any, b: Any) -> Any:
    """In the type of a. It is b if either is NaN."""
    return select(a > b, a, b)


@primitive(lambda a, b: a, _emit_extreme(operator.lt))
def minimum(a: Any, b: Any) -> Any:
    return select(a < b, a, b)


def _emit_sqrt(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.get_function(math.sqrt, signature)(builder, args)


@primitive(lambda x: x, _emit_sqrt)
def sqrt(x: Real) -> Real:
    """NaN below zero, where math.sqrt would raise in Python."""
    return np.sqrt(x)


def _emit_last_place(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, bits = args[0].type, signature.return_type.bitwidth
    x, mask = (builder.bitcast(x, ir.IntType(bits)) for x in (args[0], kind(-math.inf)))
    epsilon = kind(float(np.finfo(f"float{bits}").eps))
    return builder.fmul(builder.bitcast(builder.and_(x, mask), kind), epsilon)


@primitive(lambda x: x, _emit_last_place)
def last_place(x: Real) -> Real:
    """The step from x to the next float away from zero."""
    return np.spacing(x / 2) * 2  # which is finite at the largest float too


def _emit_peak(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    word = context.get_value_type(signature.return_type)
    others = (builder.extract_value(args[1], i) for i in range(len(signature.args[1])))
    no_sign = word(2 ** (word.width - 1) - 1)
    bits = [builder.and_(builder.bitcast(x, word), no_sign) for x in (args[0], *others)]
    return reduce(lambda a, b: builder.select(builder.icmp_signed(">", a, b), a, b), bits)


@primitive(lambda x, others: types.Integer.from_bitwidth(x.bitwidth), _emit_peak)
def peak(x: Real, others: tuple[Real, ...]) -> int:
    """The bits of the largest magnitude. They order as magnitudes do, with NaN above infinity."""
    return max(int(abs(y).view(f"i{y.itemsize}")) for y in (x, *others))


def _type_head(array: Any, count: Any) -> Any:
    is_constant = isinstance(count, types.IntegerLiteral)
    return types.UniTuple(array.dtype, count.literal_value) if is_constant else None


def _emit_head(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array, result = signature.args[0], signature.return_type
    item = context.get_function(operator.getitem, array.dtype(array, types.intp))
    indices = (context.get_constant(types.intp, i) for i in range(len(result)))
    return context.make_tuple(builder, result, [item(builder, (args[0], i)) for i in indices])


@primitive(_type_head, _emit_head)
def head(array: Any, count: int) -> tuple[Real, ...]:
    """The first few elements as a tuple. `count` is a constant."""
    return tuple(array[i] for i in range(count))


def _ptx(builder: Any, instruction: str, constraints: str, result: Any, x: Any) -> Any:
    return builder.asm(ir.FunctionType(result, [x.type]), instruction, constraints, [x], False)


def _lacks_float16(context: Any) -> bool:
    """Without the instructions, LLVM would call conversions that the process may not have."""
    triple, _, features = context.codegen().magic_tuple()
    return not (triple.startswith(("aarch64", "arm64")) or "+f16c" in features)


def _widen_by_bits(code: int) -> Real:
    shifted = i32((code & 0x7FFF) << 13)
    normal = float_of(shifted + select(shifted >= 31 << 23, i32(224 << 23), 112 << 23))
    subnormal = float_of(shifted + (113 << 23)) - f32(2.0**-14)
    return float_of(bits_of(select(shifted < 1 << 23, subnormal, normal)) | (code & 0x8000) << 16)


def _narrow_by_bits(x: Real) -> int:
    bits = bits_of(abs(x))
    normal = minimum(i32(bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00)
    code = select(bits < 113 << 23, bits_of(abs(x) + f32(0.5)) - (126 << 23), normal)
    return i32(select(x != x, i32(0x7E00), code) | bits_of(x) >> 16 & 0x8000)


def _emit_widen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    code = context.cast(builder, args[0], signature.args[0], types.int32)
    if builder.module.triple.startswith("nvptx"):
        return _ptx(builder, "cvt.f32.f16 $0, $1;", "=f,h", _FLOAT, builder.trunc(code, _INT16))
    if _lacks_float16(context):
        return context.compile_internal(builder, _widen_by_bits, types.float32(types.int32), [code])
    return builder.fpext(builder.bitcast(builder.trunc(code, _INT16), _HALF), _FLOAT)


def _emit_narrow(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if builder.module.triple.startswith("nvptx"):
        return builder.zext(_ptx(builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", _INT16, *args), _INT32)
    if _lacks_float16(context):
        return context.compile_internal(builder, _narrow_by_bits, signature, args)
    return builder.zext(builder.bitcast(builder.fptrunc(args[0], _HALF), _INT16), _INT32)


@primitive(lambda code: types.float32, _emit_widen)
def widen_f16(code: int) -> Real:
    """The value of a float16's bits."""
    return np.float32(np.uint16(int(code) & 0xFFFF).view(np.float16))


@primitive(lambda x: types.int32 if x == types.float32 else None, _emit_narrow)
def narrow_f16(x: Real) -> int:
    """The bits of the nearest float16, ties to even."""
    with np.errstate(over="ignore"):
        return int(np.float16(x).view(np.uint16))
