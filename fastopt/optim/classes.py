"""`fastopt.Adam` and the rest. Editors read them from classes.pyi, which `make stubs` writes."""

from typing import Any

from .optimizer import Optimizer
from .settings import Settings
from .signatures import Argument, arguments_of, classes_for, declare

_PARAMS = {"params": Argument("params", Argument.POSITIONAL_OR_KEYWORD, annotation=Any)}
_ALLOCATE = {"allocate": arguments_of(Optimizer)["allocate"]}

declare(Optimizer.__init__, arguments_of(Optimizer, Settings))

_classes = classes_for(
    Optimizer, "fastopt", lambda rule: _PARAMS | arguments_of(rule, Settings) | _ALLOCATE
)
globals().update(_classes)
__all__ = ["Optimizer", *_classes]
