"""A pack is the few elements that one thread holds in registers. Loops over it are unrolled."""

from collections import namedtuple
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from numba import types
from numba.extending import lower_builtin, type_callable

from fastopt.backends.numba.primitives import primitive

Pack = Any


@cache
def pack_class(width: int) -> Any:
    """Packs are the only named tuples in kernels, which is how `each` knows them."""
    return namedtuple(f"Pack{width}", [f"x{i}" for i in range(width)])


def pack_type(element: Any, width: int) -> Any:
    return types.NamedUniTuple(element, width, pack_class(width))


def _is_tuple(x: Any) -> bool:
    return isinstance(x, tuple | types.BaseTuple)


def _width_in(x: Any) -> int:
    """Of the packs in a value or a Numba type; 0 if it has none."""
    if isinstance(x, types.NamedUniTuple) or hasattr(x, "_fields"):
        return len(x)
    return max(map(_width_in, x), default=0) if _is_tuple(x) else 0


def _lane(x: Any, i: int) -> Any:
    if not isinstance(x, tuple):
        return x
    return x[i] if hasattr(x, "_fields") else tuple([_lane(part, i) for part in x])


def _gather(lanes: Any) -> Any:
    if isinstance(lanes[0], tuple):
        return tuple(map(_gather, zip(*lanes, strict=True)))
    return pack_class(len(lanes))(*lanes)


def each(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Call a scalar function on every lane of the packs among `arguments`, at any depth.

    The result has a pack wherever the function's has a scalar.
    """
    return _gather([function(*_lane(arguments, i)) for i in range(_width_in(arguments))])


def _lane_type(kind: Any) -> Any:
    if isinstance(kind, types.NamedUniTuple):
        return kind.dtype
    if _width_in(kind):
        return types.BaseTuple.from_types([_lane_type(part) for part in kind])
    return types.unliteral(kind)


def _gathered_type(kind: Any, width: int) -> Any:
    if _is_tuple(kind):
        return types.BaseTuple.from_types([_gathered_type(part, width) for part in kind])
    return pack_type(kind, width)


@type_callable(each)
def _type_each(context: Any) -> Any:
    def typer(function: Any, arguments: Any) -> Any:
        call = context.resolve_function_type(function, tuple(_lane_type(arguments)), {})
        return _gathered_type(call.return_type, _width_in(arguments))

    return typer


def _caller(context: Any, builder: Any, function: Any, kinds: tuple[Any, ...]) -> tuple[Any, Any]:
    """A function that emits one call, and the type of its result."""
    signature = context.typing_context.resolve_function_type(function, kinds, {})
    emit = context.get_function(function, signature)

    def call(values: Any) -> Any:
        given = [context.cast(builder, *x) for x in zip(values, kinds, signature.args, strict=True)]
        return emit(builder, given)

    return call, signature.return_type


@lower_builtin(each, types.Any, types.Any)
def _emit_each(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def parts(value: Any, kind: Any, i: int) -> list[Any]:
        return [lane(builder.extract_value(value, n), part, i) for n, part in enumerate(kind)]

    def lane(value: Any, kind: Any, i: int) -> Any:
        if isinstance(kind, types.NamedUniTuple):
            return builder.extract_value(value, i)
        if _width_in(kind):
            return context.make_tuple(builder, _lane_type(kind), parts(value, kind, i))
        return context.cast(builder, value, kind, _lane_type(kind))

    def gather(lanes: list[Any], kind: Any) -> Any:
        members = lanes
        if _is_tuple(kind):
            members = [
                gather([builder.extract_value(x, n) for x in lanes], part)
                for n, part in enumerate(kind)
            ]
        return context.make_tuple(builder, _gathered_type(kind, len(lanes)), members)

    function, kinds = signature.args
    call, result = _caller(context, builder, function, tuple(_lane_type(kinds)))
    return gather([call(parts(args[1], kinds, i)) for i in range(_width_in(kinds))], result)


def _emit_fold(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    function, pack = signature.args
    call, result = _caller(context, builder, function, (pack.dtype,) * 2)
    lanes = [builder.extract_value(args[1], i) for i in range(len(pack))]
    return reduce(lambda *pair: context.cast(builder, call(pair), result, pack.dtype), lanes)


@primitive(lambda function, pack: pack.dtype, _emit_fold)
def fold(function: Callable[[Any, Any], Any], pack: Pack) -> Any:
    return reduce(function, pack)
