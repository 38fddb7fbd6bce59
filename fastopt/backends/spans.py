"""What the dispatcher hands a backend, and what it gets back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastopt.arrays.gradients import Masked, Outer, Rows, Source
from fastopt.arrays.memory import Array
from fastopt.formats.dtypes import FLOAT64, wide_dtype
from fastopt.formats.rounding import grid_of
from fastopt.rules import Rule
from fastopt.rules.base import MAX_SLOTS
from fastopt.rules.options import ranges_of
from fastopt.state.counters import CLOCK as CLOCK

# csrc/fastopt.h's fastopt_rule, which Numba's kernels read too. A test holds it to the header.
_RULE_NUMBERS = (
    "lr weight_decay eps beta1 beta2 momentum dampening lr_decay initial_accumulator_value "
    "alpha rho gamma momentum_decay ema_decay"
)
_RULE_FLAGS = (
    "maximize decoupled_weight_decay nesterov averaged_momentum eps_inside_sqrt rowwise centered "
    "amsgrad"
)
RULE = np.dtype(
    [("kind", np.int32), ("window", np.int32)]
    + [(name, np.float64) for name in _RULE_NUMBERS.split()]
    + [(name, np.bool_) for name in _RULE_FLAGS.split()]
    + [("slots", np.float64, MAX_SLOTS), ("bounds", np.float64, 2)],
    align=True,
)
_FIELD_NAMES = {"betas[0]": "beta1", "betas[1]": "beta2", "momentum_form": "averaged_momentum"}
_ZEROS = dict.fromkeys((RULE.names or ())[:-2], 0)  # for each field that is one number
_places: dict[type, dict[str, str | int]] = {}
_LR_WORD = RULE.fields["lr"][1] // 8 if RULE.fields else 0


def places(rule: Rule) -> dict[str, str | int]:
    """Where each of a rule's `scalars` lies in a RULE: in the field of its name and type,
    or else in the next slot. Only the C library reads switches, since Numba compiles them in."""
    if type(rule) in _places:
        return _places[type(rule)]
    found: dict[str, str | int] = {}
    for name, value in rule.scalars.items():
        field, is_switch = _FIELD_NAMES.get(name, name), isinstance(value, bool | str)
        types = "b" if is_switch else "if" if isinstance(value, int) else "f"
        is_free = field in _ZEROS and field not in found.values()
        if is_free and RULE[field].kind in types:
            found[name] = field
        elif rule.kind is not None or not is_switch:
            found[name] = sum(isinstance(place, int) for place in found.values())
    return _places.setdefault(type(rule), found)


def _ends_of(rule: Rule) -> tuple[float, float]:
    low, high = rule.bounds or (None, None)
    return -np.inf if low is None else low, np.inf if high is None else high


class Group:
    """The hyperparameters that some parameters share. They may change between steps.

    `lr` is this step's rate, whatever `rule.lr` is. `record` says the same as a fastopt_rule, at an
    address that never changes.
    """

    __slots__ = ("_words", "ema_decay", "lr", "record", "rule")

    def __init__(self, rule: Rule, ema_decay: float | None = None) -> None:
        self.record = np.zeros(1, RULE)
        self._words = self.record.view(np.float64).data
        self.set_rule(rule, ema_decay)

    def set_rule(self, rule: Rule, ema_decay: float | None) -> None:
        self.rule, self.ema_decay = rule, ema_decay
        kind, scalars = -1 if rule.kind is None else rule.kind, {**rule.scalars, "lr": 0}
        values: dict[Any, Any] = {**_ZEROS, "kind": kind, "ema_decay": ema_decay or 0}
        for name, place in places(rule).items():
            value = values[place] = scalars[name]
            if value is None:  # which leaves the choice to the kernel
                values[place] = -1
            elif isinstance(value, str):  # which is stored as its position among the choices
                choices = ranges_of(rule.__dataclass_fields__[name])[0].choices
                values[place] = choices.index(value) if choices else 0
        slots = [values.pop(slot, 0) for slot in range(MAX_SLOTS)]
        self.record[0] = (*values.values(), slots, _ends_of(rule) if rule.bounds else (0, 0))
        self.set_lr(0.0 if callable(rule.lr) else rule.lr)

    def set_lr(self, lr: float) -> None:
        self.lr = self._words[_LR_WORD] = lr  # type: ignore[call-overload]


class Whole(Protocol):
    """The tensor that a parameter is a shard of, for a rule that orthogonalises it.

    Both methods take and return arrays of the gradients' library, with their axes in the tensor's
    own order. Each step calls them once for every shard that has a gradient, an empty one included,
    in the order of the parameters' ids.
    """

    shape: tuple[int, ...]

    def gather(self, part: Any) -> Any:
        """The whole, from every rank's part."""

    def part_of(self, whole: Any) -> Any:
        """This rank's part."""


@dataclass(slots=True)
class Span:
    """One parameter in one step. Its arrays are flat, contiguous and in one memory."""

    label: str
    id: int
    offset: int  # of its first element, when it is a shard
    group: Group
    clock: Array  # one CLOCK
    weights: Array
    state: dict[str, Array]  # as fastopt.state lays it out
    row_width: int
    grad: Array | None = None  # None leaves the parameter alone
    source: Source | None = None  # tidy and in the span's order; `grad` is then its values
    copy: Array | None = None
    shape: tuple[int, ...] = ()  # of the parameter
    sums: Array | None = None  # if the rule sums over the tensor
    order: tuple[int, ...] = ()  # of the parameter's axes in the flat arrays, slowest first
    whole: Whole | None = None

    @property
    def rule(self) -> Rule:
        return self.group.rule.for_shape(self.shape)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.source, Rows | Masked)

    @property
    def is_outer(self) -> bool:
        return isinstance(self.source, Outer)


class Form(NamedTuple):
    """What decides the code of a span's kernel. It keeps none of the span's arrays alive."""

    code: Any  # the rule's part: its variant, or what a backend has made of that
    weights: np.dtype
    grad: np.dtype  # an absent one is taken to be like the weights, should a later step bring it
    copy: np.dtype | None
    states: tuple[tuple[np.dtype, bool], ...]  # type, and whether signed
    has_low_bits: bool
    has_ema: bool
    is_sparse: bool
    is_outer: bool
    by_row: bool  # whether it takes each row's mean g²
    planes: int  # earlier steps in a window's sum
    is_factored: bool

    @classmethod
    def of(cls, span: Span) -> Self:
        rule, state = span.rule, span.state
        return cls(
            rule.variant,
            span.weights.dtype,
            (span.weights if span.grad is None else span.grad).dtype,
            None if span.copy is None else span.copy.dtype,
            tuple((state[declared.name].dtype, declared.signed) for declared in rule.states),
            "low_bits" in state,
            "ema" in state,
            span.is_sparse,
            span.is_outer,
            rule.walks_rows,
            rule.history_length,
            rule.is_factored,
        )

    @property
    def real(self) -> np.dtype:
        return wide_dtype(self.weights)

    @property
    def limits(self) -> tuple[float, float, float]:
        """What weights and state stay below, so that no rounding reaches infinity; and the
        `grid_of` the weights."""
        stored = self.weights, *(dtype for dtype, _ in self.states)
        limit = 2.0**1023 if all(dtype == FLOAT64 for dtype in stored) else 2.0**127
        return limit, *grid_of(self.weights)


class Extras(NamedTuple):
    """One step's options, as fastopt_options describes them. None stands for "not used"."""

    grad_scale: float | None = None
    max_grad_norm: float | None = None
    max_grad_value: float | None = None
    squared_norm: float | None = None
    skip_nonfinite: bool = False
    most_skips: int = 0  # in a row, of which the last raises; 0 for no limit
    zero_grads: bool = False
    seed: int = 0
    counted: bool = True  # whether an applied step adds one to the plan's counter
    threads: int = 1
    openmp: tuple[int, int, int] | None = None  # a host's runtime, as in csrc/python/openmp.h
    phase: int = 0  # a fastopt_phase

    @property
    def needs_norm(self) -> bool:
        clips = self.max_grad_norm is not None
        return clips or self.skip_nonfinite or self.squared_norm is not None

    @property
    def variant(self) -> tuple[bool, ...]:
        """What decides the code that runs."""
        scale, norm, value, total, skips, _, zeroes = self[:7]
        return scale is None, norm is None, value is None, total is None, skips, zeroes


# Steps counted so far; the norm, if one was needed; whether the step was applied; and None, or the
# index of the first span whose gradient is an error (-1 if unknown). A skipped step is no error.
Outcome = tuple[int, float | None, bool, int | None]
