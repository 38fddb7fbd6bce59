"""What the dispatcher hands a backend, and what it gets back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays.memory import Array
from fastopt.rules import Custom, Rule
from fastopt.state.counters import CLOCK as CLOCK

# Mirrors of csrc/fastopt.h, which Numba's kernels read too. A test holds them to the header.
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
    + [("reserved", np.uint64, 8)],
    align=True,
)
_EVERY_RULES = ("maximize", "weight_decay", "decoupled_weight_decay", "ema_decay")
_LR_WORD = RULE.fields["lr"][1] // 8 if RULE.fields else 0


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
        values: dict[str, Any] = {**rule.hyperparameters, "lr": 0, "ema_decay": ema_decay or 0}
        if isinstance(rule, Custom):  # whose own options mean nothing to the named fields
            values = {name: values[name] for name in _EVERY_RULES}
            values["reserved"] = np.array([*rule.numbers, *[0.0] * 8][:8]).view(np.uint64)
        values["kind"] = -1 if rule.kind is None else rule.kind
        values["beta1"], values["beta2"] = values.get(
            "betas", (values.get("beta1", 0), values.get("beta2", 0))
        )
        values["averaged_momentum"] = values.get("momentum_form") == "average"
        self.record[0] = tuple(values.get(name, 0) for name in RULE.names or ())
        self.set_lr(0.0 if callable(rule.lr) else rule.lr)

    def set_lr(self, lr: float) -> None:
        self.lr = self._words[_LR_WORD] = lr  # type: ignore[call-overload]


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
    rows: np.ndarray | None = None  # on the host, and in range; makes `grad` those rows' values
    copy: Array | None = None


class Extras(NamedTuple):
    """One step's options, as fastopt_options describes them. None stands for "not used"."""

    grad_scale: float | None = None
    max_grad_norm: float | None = None
    max_grad_value: float | None = None
    squared_norm: float | None = None
    skip_nonfinite: bool = False
    zero_grads: bool = False
    seed: int = 0
    counted: bool = True  # whether an applied step adds one to the plan's counter
    threads: int = 1
    openmp: tuple[int, int, int] | None = None  # a host's runtime, as in csrc/python/openmp.h

    @property
    def needs_norm(self) -> bool:
        return (
            self.skip_nonfinite or self.max_grad_norm is not None or self.squared_norm is not None
        )

    @property
    def variant(self) -> tuple[bool, ...]:
        """What decides the code that runs."""
        used = (self.grad_scale, self.max_grad_norm, self.max_grad_value, self.squared_norm)
        return (*(value is not None for value in used), self.skip_nonfinite, self.zero_grads)


# Steps counted so far; the norm, if one was needed; whether the step was applied; and None, or the
# index of the first span whose gradient is an error (-1 if unknown). A skipped step is no error.
Outcome = tuple[int, float | None, bool, int | None]
