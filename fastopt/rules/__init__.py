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

__all__ = [
    "BUILTIN",
    "SGD",
    "AdaDec",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rule",
    "State",
]
