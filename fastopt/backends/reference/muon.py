"""Muon as its authors write it."""

import math
from typing import Any

import numpy as np

from fastopt.rules import Muon

from .rules import Step, descent


def smallest_norm(rule: Muon, wide: np.dtype) -> float:
    """ε, or else a norm whose squares the weights' arithmetic can sum without underflow."""
    return max(rule.eps, 2.0**-40 if wide.itemsize == 4 else 2.0**-480)


@np.errstate(all="ignore")
def orthogonalised(rule: Muon, u: np.ndarray, wide: np.dtype) -> np.ndarray:
    """X, for each matrix in the last two axes of U."""
    if u.shape[-2] > u.shape[-1]:
        return orthogonalised(rule, u.mT, wide).mT
    x = u / np.maximum(np.linalg.matrix_norm(u, keepdims=True), smallest_norm(rule, wide))
    for a, b, c in rule.triples:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def scaled(rule: Muon, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """sX"""
    height, width = shape[0], math.prod(shape) / shape[0]
    if rule.adjust_lr_fn == "match_rms_adamw":
        return max(height, width) ** 0.5 / 5 * x
    return (height / width) ** 0.5 * x if height > width else x


@descent.register
def _muon(rule: Muon, x: Step) -> Any:
    """A first run finds U. In a second, what is known of the whole tensor is this piece of sX."""
    m = x.average("momentum_buffer", rule.momentum, x.g)
    x.measured.append((1 - rule.momentum) * x.g + rule.momentum * m if rule.nesterov else m)
    return x.lr * x.totals
