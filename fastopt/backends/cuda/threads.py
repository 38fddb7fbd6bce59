"""How a kernel's threads find and meet one another, on a GPU and in Numba's simulator.

This is the only module that imports numba.cuda.
"""

import queue
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, from_dtype, types

from fastopt.backends.numba.primitives import primitive, scalar

WARP = 32
_INT32 = ir.IntType(32)
_SHARED = 3  # its address space

if getattr(cuda, "implementation", None) != "NVIDIA":
    raise ImportError("it needs numba-cuda: install fastopt's cuda extra")


@cache
def _import_compiler() -> None:
    """numba-cuda registers an overload of np.row_stack, which NumPy 2.5 has removed."""
    if "row_stack" not in vars(np):
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]


def compile_ir(kernel: Callable[..., None], capability: Any, bounds: tuple[int, int]) -> bytes:
    """For link-time optimisation. Every argument of a kernel is an int64."""
    _import_compiler()
    signature = (types.int64,) * kernel.__code__.co_argcount
    options = {"device": False, "abi": "numba", "output": "ltoir", "launch_bounds": bounds}
    return cuda.compile(kernel, signature, cc=capability, **options)[0]


def simulate(
    kernel: Callable[..., None], blocks: int, threads: int, arguments: Sequence[int]
) -> None:
    # The simulator stands in for `cuda` in the module of the function that it runs.
    def run() -> None:
        with np.errstate(all="ignore"):
            kernel(*arguments)

    _mail.clear()
    cuda.jit(run)[blocks, threads]()


@scalar
def thread() -> int:
    return cuda.threadIdx.x  # type: ignore[return-value]


@scalar
def block() -> int:
    return cuda.blockIdx.x  # type: ignore[return-value]


@scalar
def barrier() -> None:
    cuda.syncthreads()  # type: ignore[call-arg]


@scalar
def fence() -> None:
    """Other blocks see this thread's earlier accesses before its later ones."""
    cuda.threadfence()


@cache
def shared_array(length: int, dtype: np.dtype) -> Callable[[], Any]:
    """A function that gives the block's array of this length and type. Call it in one place."""
    pointer = types.CPointer(from_dtype(dtype))
    simulated = np.empty(length, dtype)  # the simulator runs one block at a time

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.ArrayType(context.get_data_type(pointer.dtype), length)
        name = f"shared_{dtype.name}_{length}"
        variable = ir.GlobalVariable(builder.module, kind, name, _SHARED)
        variable.linkage, variable.align = "internal", 16
        variable.initializer = kind(ir.Undefined)
        return builder.addrspacecast(variable, context.get_value_type(pointer))

    return primitive(lambda: pointer, emit)(lambda: simulated)


def _emit_apart(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.function.attributes.discard("alwaysinline")
    builder.function.attributes.add("noinline")


@primitive(lambda: types.none, _emit_apart)
def never_inlined() -> None:
    """Keeps the calling function, and its float64, out of the kernel's own code."""


def _emit_exchange(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = args[0].type
    partner = [context.cast(builder, args[i], signature.args[i], types.int32) for i in (1, 2)]
    shuffle = ir.FunctionType(_INT32, [_INT32] * 3)

    def exchanged(word: Any) -> Any:
        code = "shfl.sync.bfly.b32 $0, $1, $2, 31, $3;"
        return builder.asm(shuffle, code, "=r,r,r,r", [word, *partner], True)

    if signature.return_type.bitwidth == 32:
        return builder.bitcast(exchanged(builder.bitcast(args[0], _INT32)), kind)
    halves = builder.bitcast(args[0], ir.VectorType(_INT32, 2))
    for i in map(_INT32, range(2)):
        halves = builder.insert_element(halves, exchanged(builder.extract_element(halves, i)), i)
    return builder.bitcast(halves, kind)


_mail: dict[tuple[int, int], queue.SimpleQueue[Any]] = {}


@primitive(lambda x, distance, lanes: x, _emit_exchange)
def exchange(x: Any, distance: int, lanes: int) -> Any:
    """Swap values with the thread whose number differs in the bit `distance`.

    All the warp's threads in the mask `lanes` must call this together.
    """
    own, other = thread(), thread() ^ distance
    _mail.setdefault((own, other), queue.SimpleQueue()).put(x)
    return _mail.setdefault((other, own), queue.SimpleQueue()).get(timeout=60)


@scalar
def team_sum(x: Any, team: int) -> Any:
    """Over `team` neighbouring threads, a power of two within a warp. All get the same bits."""
    lanes = ((1 << team) - 1) << (thread() % WARP & -team)
    distance = 1
    while distance < team:
        x += exchange(x, distance, lanes)
        distance *= 2
    return x
