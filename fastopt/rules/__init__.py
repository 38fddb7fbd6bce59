"""Update rules: immutable hyperparameters, and the state that each rule keeps."""

from .base import Rule, State
from .builtin import (
    BUILTIN,
    SGD,
    AdaDec,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
)
from .custom import Custom, custom

__all__ = [
    "BUILTIN",
    "SGD",
    "AdaDec",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Custom",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rule",
    "State",
    "custom",
]
