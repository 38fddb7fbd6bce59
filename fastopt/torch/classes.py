"""`fastopt.torch.Adam` and the rest, with the signatures of their namesakes in torch.optim.

Editors read them from classes.pyi, which `make stubs` writes.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.optim.settings import Settings
from fastopt.optim.signatures import Argument, Arguments, arguments_of, classes_for, declare
from fastopt.rules import Rule
from fastopt.rules.builtin import SparseAdam

from .optimizer import Optimizer
from .options import Switches, namesake_of

_PARAMS = {"params": Argument("params", Argument.POSITIONAL_OR_KEYWORD, annotation=ParamsT)}


def _arguments_for(rule: type[Rule]) -> Arguments:
    arguments = _PARAMS | arguments_of(namesake_of(rule), rule, Switches, Settings)
    return arguments | {"lr": arguments["lr"].replace(annotation=float | Tensor)}


declare(Optimizer.__init__, arguments_of(Optimizer, Switches, Settings))

_classes = classes_for(Optimizer, "fastopt.torch", _arguments_for, SparseAdam)
globals().update(_classes)
__all__ = ["Optimizer", *_classes]
