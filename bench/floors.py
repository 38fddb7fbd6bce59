"""Loops that move the bytes which a step must move, with next to no arithmetic: see floor.c."""

import ctypes
import itertools
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import fastopt
from fastopt.arrays.memory import HOST, address
from fastopt.system import threads

from .work import Contender, Work


class _Arrays(ctypes.Structure):
    _fields_ = (
        ("read", ctypes.c_void_p * 4),
        ("written", ctypes.c_void_p * 4),
        ("size", ctypes.c_int64),
        ("reads", ctypes.c_int32),
        ("writes", ctypes.c_int32),
        ("threads", ctypes.c_int32),
    )


@cache
def compiled(source: str) -> Any:
    """A C file of this folder, linked with the library that the package carries."""
    include = Path(fastopt.get_include())
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{source}.so"
        sources = [Path(__file__).with_name(source), include.with_name("lib") / "libfastopt.a"]
        flags = ["-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["cc", *flags, f"-I{include}", *sources, "-lm", "-o", library], check=True)
        return ctypes.CDLL(library)


# The fewest passes that a rule needs over each tensor: the arrays that each only reads, and those
# that it writes. w is the weights, g the gradient, and digits are state.
_PASSES = {
    "LAMB": [("wg", "01"), ("01", "w")],
    "LARS": [("wg", ""), ("g", "w0")],
    "StableAdamW": [("g", "1"), ("g1", "w0")],
    "Adafactor": [("wg", ""), ("g", "w")],
}


def floor(work: Work, reads_gradient: bool = True) -> Contender:
    run, passes = compiled("floor.c").floor_pass, []
    for weights, grad in zip(work.weights(), work.grads(), strict=True):
        states = [x for x in work.rule.for_shape(weights.shape).states if x.per == "element"]
        state = {
            str(i): HOST.zeros(weights.shape, weights.dtype, weights) for i in range(len(states))
        }
        held = {"w": weights, "g": grad, **state}
        for read, written in _PASSES.get(work.rule.name, [("g" * reads_gradient, ["w", *state])]):
            pointers = (tuple(address(held[x]) for x in names) for names in (read, written))
            passes.append(_Arrays(*pointers, weights.size, len(read), len(written)))
            passes[-1].held = held
    calls = [(arrays, ctypes.byref(arrays), arrays.size < 32768) for arrays in passes]

    def touch() -> None:
        for arrays, pointer, is_small in calls:
            arrays.threads = 1 if is_small else threads.limit
            run(pointer)

    return Contender(touch, None)


class _Scattered(ctypes.Structure):
    _fields_ = (
        ("grad", ctypes.c_void_p),
        ("written", ctypes.c_void_p * 3),
        *((name, ctypes.c_void_p) for name in ("per_row", "rows", "grad_rows")),
        *((name, ctypes.c_int64) for name in ("count", "width")),
        *((name, ctypes.c_int32) for name in ("writes", "threads")),
    )


def floor_of_rows(
    rule: fastopt.rules.Rule, table: np.ndarray, grad: np.ndarray, batches: Iterable[Any]
) -> Contender:
    """A batch is distinct rows of the table, and the row of `grad` for each."""
    per_element = [x for x in rule.states if x.per == "element"]
    written = [table, *(HOST.zeros(table.shape, table.dtype, table) for _ in per_element)]
    per_row = np.zeros(len(table), table.dtype)
    for array in (*written, per_row):
        HOST.commit(array.reshape(-1))
    shared = address(grad), tuple(map(address, written)), address(per_row) * rule.walks_rows
    passes = []
    for rows, grad_rows in batches:
        sizes = len(rows), table.shape[1], len(written), threads.limit
        passes.append(_Scattered(*shared, address(rows), address(grad_rows), *sizes))
        passes[-1].held = rows, grad_rows, grad, written, per_row
    run, turns = compiled("floor.c").floor_rows, itertools.cycle(map(ctypes.byref, passes))
    return Contender(lambda: run(next(turns)), None)
