"""The handle through which the user's compiled code reaches an optimizer's plan."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fastopt.arrays.layout import Order
from fastopt.arrays.memory import address
from fastopt.backends.spans import Extras, Form, Group, Span
from fastopt.formats.dtypes import FLOAT32, FLOAT64, INT8_CODES

from . import sources, step
from .compiler import DIGEST, kernel
from .cpu import Plan, stages_for
from .records import words

MAX_DIMENSIONS = 64

# `job` is 0 once the handle is closed. `written` lists the start and end of each range of memory
# that a step writes, in order. The last name makes the type differ between versions of these
# sources, so that Numba never loads a caller that was compiled for another.
HANDLE = words(
    "job step open_sources parameters groups group_count written written_count has_schedule "
    f"fault culprit version_{DIGEST}"
)
GROUP = words("rule", "lr lr_scale")

# The gradients that each parameter accepts. `stages` has the code for float32 and for float64 ones.
PARAMETER = words(
    "ndim takes_rows",
    "",
    ("stages", np.int64, 2),
    ("shape", np.int64, MAX_DIMENSIONS),
    ("strides", np.int64, MAX_DIMENSIONS),  # in elements
    ("label", "U80"),
)

Geometry = tuple[tuple[int, ...], Order]  # a parameter's shape, and the order of its axes in memory


def with_each_gradient(*spans: Span) -> list[Span]:
    """The spans with each type of gradient that compiled code may bring."""
    return [replace(x, grad=np.empty(0, dtype)) for x in spans for dtype in (FLOAT32, FLOAT64)]


def _describe(spans: Sequence[Span], geometries: Sequence[Geometry], extras: Extras) -> np.ndarray:
    records = np.zeros(len(spans), PARAMETER)
    for own, span, (shape, order) in zip(records, spans, geometries, strict=True):
        own["label"], own["ndim"], stride = span.label, len(shape), 1
        for axis in reversed(order):
            own["shape"][axis], own["strides"][axis] = shape[axis], stride
            stride *= shape[axis]
        has_blocks = any(array.dtype == INT8_CODES for array in span.state.values())
        in_c_order = bool(order) and list(order) == sorted(order)
        needs_dense = has_blocks or "ema" in span.state or span.rule.needs_dense
        own["takes_rows"] = in_c_order and not needs_dense
        forms = map(Form.of, with_each_gradient(span))
        own["stages"] = [stages_for(form, span.rule, extras) for form in forms]
    return records


@contextmanager
def open_handle(
    plan: Plan,
    spans: Sequence[Span],
    geometries: Sequence[Geometry],
    has_schedule: bool,
    lr_scales: Mapping[Group, float],
) -> Iterator[np.ndarray]:
    """One HANDLE, for a prepared plan that nothing else uses."""
    # The handle has its own copy of the rules, so that its rates never reach the optimizer's.
    rules = {span.group: span.group.record.copy() for span in spans}
    plan.table["rule"] = [address(rules[span.group]) for span in spans]
    arrays = [x for span in spans for x in (span.weights, *span.state.values()) if x.size]
    tables = {
        "job": plan.job,
        "parameters": _describe(spans, geometries, plan.extras),
        "groups": np.array(
            [(address(rule), x.lr, lr_scales[x]) for x, rule in rules.items()], GROUP
        ),
        "written": np.array(sorted((address(x), address(x) + x.nbytes) for x in arrays), np.int64),
    }
    handle = np.zeros(1, HANDLE)
    for name, table in tables.items():
        handle[name] = address(table)
    handle["group_count"], handle["written_count"] = len(rules), len(arrays)
    handle["step"], handle["open_sources"] = (
        kernel(x).address for x in (step.step, sources.open_sources)
    )
    handle["has_schedule"] = has_schedule
    try:
        yield handle
    finally:
        handle["job"] = 0
