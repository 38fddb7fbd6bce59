"""One optimizer class for each built-in rule."""

import inspect
from typing import Any, ClassVar

import numpy as np

from fastopt import rules, validation

from .optimizer import Optimizer
from .settings import OPTIONS, Settings


class _RuleOptimizer(Optimizer):
    """Takes its rule's hyperparameters, in torch's order, and then any optimizer's options."""

    __slots__ = ()
    rule_type: ClassVar[type[rules.Rule]]

    def __init_subclass__(cls, rule: type[rules.Rule] | None = None) -> None:
        if rule is None:
            return
        cls.rule_type, cls.__doc__ = rule, rule.__doc__
        params = inspect.Parameter("params", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        others = (
            x for source in (rule, Settings) for x in inspect.signature(source).parameters.values()
        )
        cls.__signature__ = inspect.Signature([params, *others])  # type: ignore[attr-defined]

    def __init__(self, params: Any, *hyperparameters: Any, **options: Any) -> None:
        validation.known_options(
            type(self).__name__, options, (*self.rule_type.option_names(), *OPTIONS)
        )
        common = {name: options.pop(name) for name in OPTIONS if name in options}
        super().__init__(params, self.rule_type(*hyperparameters, **options), **common)


class SGD(_RuleOptimizer, rule=rules.SGD):
    __slots__ = ()

    def lookahead(self) -> Any:
        """Nesterov's look-ahead point θ − ημm, as new host arrays: take the next gradient there."""
        with self._lock:
            self._refresh()
            store, points = self._store, []
            for index, parameter in enumerate(store.parameters):
                point, group = store.read_master(index), parameter.group
                if momentum := group.rule.hyperparameters["momentum"]:
                    point -= group.lr * momentum * store.read_state(index, "momentum_buffer")
                points.append(np.asarray(point, parameter.dtype))
            return self._structure.unflatten(points)


class Adagrad(_RuleOptimizer, rule=rules.Adagrad):
    __slots__ = ()


class RMSprop(_RuleOptimizer, rule=rules.RMSprop):
    __slots__ = ()


class Adadelta(_RuleOptimizer, rule=rules.Adadelta):
    __slots__ = ()


class AdaDec(_RuleOptimizer, rule=rules.AdaDec):
    __slots__ = ()


class Adam(_RuleOptimizer, rule=rules.Adam):
    __slots__ = ()


class AdamW(_RuleOptimizer, rule=rules.AdamW):
    __slots__ = ()


class Adamax(_RuleOptimizer, rule=rules.Adamax):
    __slots__ = ()


class NAdam(_RuleOptimizer, rule=rules.NAdam):
    __slots__ = ()


class RAdam(_RuleOptimizer, rule=rules.RAdam):
    __slots__ = ()


class Lion(_RuleOptimizer, rule=rules.Lion):
    __slots__ = ()
