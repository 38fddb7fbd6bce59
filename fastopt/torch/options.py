"""The options that only the torch front has, and which options a group starts with."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fastopt import validation
from fastopt.optim.groups import STORAGE_KEYS, group_defaults, is_mutable
from fastopt.optim.settings import Settings
from fastopt.rules.base import Rule

from .engine import TorchEngine
from .graphs import CapturableEngine
from .offload import OffloadEngine
from .state_dicts import fixed_options


@dataclass(kw_only=True)
class Switches:
    """The options that only this front has. The first four are torch's, and go in the groups."""

    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    norm_group: Any = None
    offload: bool = False
    apply_lr_scale: bool = False


OWN_SWITCHES = "norm_group", "offload", "apply_lr_scale"
TORCH_SWITCHES = {name: x for name, x in asdict(Switches()).items() if name not in OWN_SWITCHES}


def namesake_of(rule: type[Rule]) -> Any:
    """The class whose arguments a rule's optimizer starts with: torch's, or else the rule."""
    return getattr(torch.optim, rule.__name__, rule)


def engine_class_for(options: Mapping[str, Any]) -> type[TorchEngine]:
    if not validation.flag("offload", options.get("offload", False)):
        return CapturableEngine if options.get("capturable") else TorchEngine
    if options.get("capturable"):
        raise ValueError("offload=True steps on the host, which capturable=True cannot capture")
    return OffloadEngine


def defaults_for(
    rule: Rule, settings: Settings, options: Mapping[str, Any], given: Any
) -> dict[str, Any]:
    """An optimizer's `defaults`: torch's keys, and ours only where they are used.

    torch.distributed.checkpoint reads a file by the keys of the optimizer that it loads into.
    """
    defaults = group_defaults(rule, settings, given or {})
    defaults |= {name: options.get(name, default) for name, default in TORCH_SWITCHES.items()}
    unused: dict[str, Any] = dict.fromkeys(STORAGE_KEYS)  # the value at which a key is left out
    if given is None:  # not one of the classes that stand for torch's
        unused |= {name: x for name, x in TORCH_SWITCHES.items() if name not in options}
    else:
        torchs = {*inspect.signature(namesake_of(type(rule))).parameters, *fixed_options(rule)}
        ours = {**TORCH_SWITCHES, **type(rule)().hyperparameters}
        unused |= {name: x for name, x in ours.items() if name not in torchs}
    return {
        name: value
        for name, value in defaults.items()
        if name not in unused or is_mutable(value) or value != unused[name]
    }
