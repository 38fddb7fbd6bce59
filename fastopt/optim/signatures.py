"""Makes one optimizer class for each built-in rule, with a signature that tools can read."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fastopt import validation
from fastopt.rules import BUILTIN, Rule

Argument = inspect.Parameter
Arguments = Mapping[str, Argument]


def arguments_of(*sources: Any) -> dict[str, Argument]:
    """Those of the first source as they are, and then any further ones by keyword."""
    first, *others = (inspect.signature(source).parameters for source in sources)
    arguments = dict(first)
    for name, argument in (item for other in others for item in other.items()):
        arguments.setdefault(name, argument.replace(kind=Argument.KEYWORD_ONLY))
    return arguments


def declare(init: Any, by_name: Arguments) -> None:
    """Give an `__init__` that takes `**options` the signature that its users call it with."""
    arguments = [x for x in by_name.values() if x.name not in ("given", "options")]
    own = Argument("self", Argument.POSITIONAL_OR_KEYWORD)
    init.__signature__ = inspect.Signature([own, *arguments], return_annotation=None)
    init.__annotations__ = {x.name: x.annotation for x in arguments} | {"return": None}


def classes_for(
    base: Any, module: str, arguments_for: Callable[[type[Rule]], Arguments], *others: type[Rule]
) -> dict[str, Any]:
    """By name, for the built-in rules and any `others`. Each gives `base` its hyperparameters both
    as a rule and as they were `given`."""

    def class_for(rule: type[Rule]) -> type:
        arguments = arguments_for(rule)

        def __init__(self: Any, *args: Any, **options: Any) -> None:
            validation.known_options(type(self).__name__, options, arguments)
            given = inspect.signature(__init__).bind(self, *args, **options).arguments
            own = {name: given.pop(name) for name in rule.option_names() if name in given}
            base.__init__(given.pop("self"), rule=rule(**own), given=own, **given)

        declare(__init__, arguments)
        __init__.__qualname__ = f"{rule.__name__}.__init__"
        members = {"__module__": module, "__doc__": rule.__doc__, "__init__": __init__}
        return type(rule.__name__, (base,), {**members, "__slots__": ()})

    return {rule.__name__: class_for(rule) for rule in (*BUILTIN, *others)}
