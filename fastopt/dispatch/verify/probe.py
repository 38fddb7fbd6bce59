"""Tries each kernel on a small made-up input before its first use in a process."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastopt import backends
from fastopt.arrays.gradients import Masked, Outer, Rows
from fastopt.arrays.memory import HOST, Array, Memory, memory_of
from fastopt.backends import blas
from fastopt.backends.reference.pieces import Pieces
from fastopt.backends.spans import CLOCK, Extras, Form, Group, Span
from fastopt.backends.sums import new_sums
from fastopt.dispatch.planner import Planner
from fastopt.formats.dtypes import BLOCK
from fastopt.state.layout import FACTORS, allocate, state_layout, storage_of

from .compare import Check

# Whole tiles, whole vectors and a ragged tail, both in all and in each row.
SHAPE = (33, BLOCK + 23)
ROWS = np.arange(30) * 7 % 22  # out of order, and some twice
OFFSETS = np.array([0, 4, 4, 5, 29, 30])  # with an empty bag, and a row twice in one
SAMPLES = 5  # of an outer product, unless it goes to BLAS
# On the host, a step on so many copies is cut into tasks for two threads, within and between them.
COPIES = 7
THREADED_SIZE = 32768  # fewer weights start no thread, so neither does their probe
STEPS_TAKEN = 7  # past RAdam's warm-up, and early enough for bias corrections to matter
# Values at which each of the extras bites.
EXTRAS = {"grad_scale": 2.0, "max_grad_norm": 9.0, "max_grad_value": 0.1, "squared_norm": 900.0}

_passed: set[Hashable] = set()


def _wave(size: int, frequencies: Iterator[int]) -> np.ndarray:
    """Values of either sign over two decades, from no random generator."""
    phase = np.arange(1, size + 1) * next(frequencies)
    return np.sin(phase) * 10 ** (np.cos(phase * 0.37) - 1)


def _moved(array: np.ndarray, memory: Memory) -> Array:
    moved = memory.zeros(array.shape, array.dtype)
    memory.put(moved, ..., array)
    return moved


def _uses_blas(span: Span) -> bool:
    return blas.takes(span.source) and memory_of(span.weights) is HOST


def _source_like(like: Span, frequencies: Iterator[int], memory: Memory) -> tuple[Any, int]:
    """A source with the same sides and no values, and how many rows its values must have."""
    if like.source is None:
        return None, SHAPE[0]
    sides = like.source.sides()
    if "left" in sides:
        samples = blas.LARGE_BATCH if _uses_blas(like) else SAMPLES
        left = _wave(samples * SHAPE[0], frequencies).astype(sides["left"].dtype)
        return Outer(_moved(left.reshape(samples, -1), memory), None), samples
    if "mask" in sides:
        return Masked(np.isin(np.arange(SHAPE[0]), ROWS * 3 // 2), None), SHAPE[0]
    rows = Rows(ROWS, None, OFFSETS if "offsets" in sides else None)
    if "row_weights" in sides:
        rows.weights = _wave(ROWS.size, frequencies).astype(sides["row_weights"].dtype)
    return rows, ROWS.size if rows.offsets is None else OFFSETS.size - 1


def _made_up(like: Span, extras: Extras) -> list[Span]:
    """Equal spans for the same kernel as `like`."""
    rule, form, frequencies = like.rule, Form.of(like), itertools.count(1)
    group = Group(rule.edited(lr=0.1), like.group.ema_decay and 0.9)
    weights = np.zeros(SHAPE, form.weights)
    state = allocate(state_layout(rule, weights, storage_of(rule, like.state)), weights, (0, 1))
    state = {name: array.reshape(-1) for name, array in state.items()}
    clock = np.array([(STEPS_TAKEN, (0.01, 0.5))], CLOCK)
    span = Span("the probe", 1, BLOCK, group, clock, weights.reshape(-1), state, SHAPE[1], weights)
    span.shape = SHAPE if rule.is_factored or rule.orthogonalises else (weights.size,)
    span.order = tuple(range(len(span.shape)))

    (piece,) = Pieces(span)
    signed = {"weights", "ema", *(declared.name for declared in rule.states if declared.signed)}
    values = {name: _wave(x.size, frequencies).reshape(x.shape) for name, x in piece.read().items()}
    values = {name: x / 2 if name in signed else abs(x) + 0.3 for name, x in values.items()}
    piece.write(values, seed=0, step=1)
    for name in FACTORS * rule.is_factored:
        state[name][:] = abs(_wave(state[name].size, frequencies)) + 0.03

    memory = memory_of(like.weights)
    source, grad_rows = _source_like(like, frequencies, memory)
    grad = _wave(grad_rows * SHAPE[1], frequencies)
    if not (extras.needs_norm or rule.needs_whole_tensor):  # under which nothing would move
        grad[[20, -2]] = np.nan, np.inf  # for the guard
    return [
        replace(
            span,
            clock=_moved(clock, memory),
            weights=_moved(span.weights, memory),
            state={name: _moved(array, memory) for name, array in state.items()},
            grad=_moved(grad.astype(form.grad), memory),
            source=source,
            copy=None if like.copy is None else memory.zeros((weights.size,), like.copy.dtype),
            sums=new_sums(rule, span.shape, memory),
        )
        for _ in range(COPIES if memory is HOST else 1)
    ]


def _arrays(span: Span) -> list[Any]:
    arrays = span.clock, span.weights, *span.state.values(), span.grad, span.copy, span.sums
    return [array for array in arrays if array is not None]


def probe(spans: Sequence[Span], extras: Extras, planner: Planner) -> None:
    """Raise VerificationError if a kernel that these spans need is wrong."""
    module = backends.load(planner.backend)
    if sum(span.weights.size for span in spans) < THREADED_SIZE:
        extras = extras._replace(threads=1)
    threading = extras.threads > 1, extras.openmp
    for span in spans:
        code = planner.code_of(span), _uses_blas(span)
        key = (module.Plan, module.describe(), extras.variant, threading, code)
        if key in _passed:
            continue
        used: dict[str, Any] = {k: v for k, v in EXTRAS.items() if getattr(extras, k) is not None}
        trial, trial_extras = _made_up(span, extras), extras._replace(**used)
        counter = memory_of(span.weights).zeros((1,), np.dtype(np.int64))
        plan = planner.plan(trial, counter, trial_extras)
        check = Check(trial[:1], trial_extras, planner.backend, full=True, copies=len(trial))
        check.watch(plan)
        check.compare(outcome := plan.step())
        # A copy whose bits differ takes the first's place, to be judged too. Under Muon, a matrix
        # library may round each copy in another way, which the check has not watched.
        for other in () if span.rule.orthogonalises else trial[1:]:
            pairs = list(zip(_arrays(trial[0]), _arrays(other), strict=True))
            if any(first.tobytes() != own.tobytes() for first, own in pairs):
                for first, own in pairs:
                    first[...] = own
                check.compare(outcome)
        _passed.add(key)
