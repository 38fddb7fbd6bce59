"""One class for each built-in rule, with the signature of its namesake in torch.optim."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from fastopt import rules, validation
from fastopt.optim.settings import Settings

from .optimizer import SWITCHES, Optimizer

_Argument = inspect.Parameter


def _signature(rule: type[rules.Rule], namesake: Any) -> inspect.Signature:
    """The namesake's arguments where torch has them, and then ours by keyword."""
    arguments = {"params": _Argument("params", _Argument.POSITIONAL_OR_KEYWORD)}
    arguments |= inspect.signature(namesake or rule).parameters
    others = {**SWITCHES, "norm_group": None}
    for source in (rule, Settings):
        others |= {name: x.default for name, x in inspect.signature(source).parameters.items()}
    for name, default in others.items():
        arguments.setdefault(name, _Argument(name, _Argument.KEYWORD_ONLY, default=default))
    return inspect.Signature(list(arguments.values()))


def _holds_tensor(value: Any) -> bool:
    return any(map(torch.is_tensor, value if isinstance(value, tuple | list) else [value]))


class _RuleOptimizer(Optimizer):
    rule_type: ClassVar[type[rules.Rule]]
    _arguments: ClassVar[inspect.Signature]
    _torch_keys: ClassVar[list[str]]

    def __init_subclass__(cls, rule: type[rules.Rule] | None = None) -> None:
        if rule is None:
            return
        namesake = getattr(torch.optim, rule.__name__, None)
        cls.rule_type, cls.__doc__ = rule, rule.__doc__
        cls._arguments = cls.__signature__ = _signature(rule, namesake)  # type: ignore[attr-defined]
        cls._torch_keys = list(inspect.signature(namesake or rule).parameters)
        if rule is rules.AdamW:
            cls._torch_keys.append("decoupled_weight_decay")

    def __init__(self, params: ParamsT, *hyperparameters: Any, **options: Any) -> None:
        validation.known_options(type(self).__name__, options, self._arguments.parameters)
        given = self._arguments.bind(params, *hyperparameters, **options).arguments
        del given["params"]
        own = {name: given.pop(name) for name in self.rule_type.option_names() if name in given}
        self._given = own
        super().__init__(params, self.rule_type(**own), **given)

    def _group_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """torch's keys, and ours only where they are used.

        torch.distributed.checkpoint reads a file by the keys of the optimizer that it loads into.
        """
        plain = {**SWITCHES, **self.rule_type().hyperparameters}
        defaults = {**SWITCHES, **super()._group_defaults(options)}
        # A caller may go on to edit a tensor in place.
        defaults |= {name: x for name, x in self._given.items() if _holds_tensor(x)}
        return {
            name: value
            for name, value in defaults.items()
            if name in self._torch_keys or name not in plain or value != plain[name]
        }


class SGD(_RuleOptimizer, rule=rules.SGD): ...


class Adagrad(_RuleOptimizer, rule=rules.Adagrad): ...


class RMSprop(_RuleOptimizer, rule=rules.RMSprop): ...


class Adadelta(_RuleOptimizer, rule=rules.Adadelta): ...


class AdaDec(_RuleOptimizer, rule=rules.AdaDec): ...


class Adam(_RuleOptimizer, rule=rules.Adam): ...


class AdamW(_RuleOptimizer, rule=rules.AdamW): ...


class Adamax(_RuleOptimizer, rule=rules.Adamax): ...


class NAdam(_RuleOptimizer, rule=rules.NAdam): ...


class RAdam(_RuleOptimizer, rule=rules.RAdam): ...


class Lion(_RuleOptimizer, rule=rules.Lion): ...
