"""Contenders on outer products and masks: gradients that a peer must first make dense or gather."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import fastopt

from .floors import floor_of_rows
from .work import Contender, random_array

TABLE = (2**20, 48)


@dataclass
class Product:
    batch: int
    shape: tuple[int, int] = (8192, 4096)
    options: dict[str, Any] = field(default_factory=dict)

    def factors(self) -> fastopt.Outer:
        """Positive, so that no element cancels to where its sign, and so Adam's step, is chance."""
        left, right = (random_array((self.batch, n), seed) for seed, n in enumerate(self.shape, 1))
        return fastopt.Outer(abs(left) + 0.1, abs(right) + 0.1)


def outer(work: Product, **options: Any) -> Contender:
    weights, grad = random_array(work.shape, 0), work.factors()
    opt = fastopt.AdamW(weights, **work.options, **options)
    return Contender(lambda: opt.step(grad), lambda: weights)


def _multiplier(work: Product, library: str, out: np.ndarray) -> Any:
    grad = work.factors()
    if library == "NumPy":
        return lambda: np.matmul(grad.left.T, grad.right, out=out)
    left, right, into = map(torch.from_numpy, (grad.left, grad.right, out))
    return lambda: torch.mm(left.T, right, out=into)


def product_then_torch(work: Product, library: str) -> Contender:
    weights, dense = random_array(work.shape, 0), random_array(work.shape, 1)
    param = torch.nn.Parameter(torch.from_numpy(weights))
    param.grad, multiply = torch.from_numpy(dense), _multiplier(work, library, dense)
    opt = torch.optim.AdamW([param], fused=True)

    def step() -> None:
        multiply()
        if work.options:
            torch.nn.utils.clip_grad_norm_([param], work.options["max_grad_norm"], foreach=True)
        opt.step()

    return Contender(step, lambda: weights)


def product_then_ours(work: Product, library: str) -> Contender:
    weights, dense = random_array(work.shape, 0), random_array(work.shape, 1)
    opt, multiply = fastopt.AdamW(weights, **work.options), _multiplier(work, library, dense)
    return Contender(lambda: (multiply(), opt.step(dense)), lambda: weights)


def _mask(share: float, rows: int) -> np.ndarray:
    return np.random.default_rng(2).random(rows) < share


def masked(share: float | None, shape: tuple[int, int] = TABLE, **options: Any) -> Contender:
    """Adam on a random share of the rows; or with None, on a dense gradient."""
    weights, grad = random_array(shape, 0), random_array(shape, 1)
    opt = fastopt.Adam(weights, **options)
    if share is not None:
        grad = fastopt.Masked(_mask(share, shape[0]), grad)
    opt.prepare(grad)
    return Contender(lambda: opt.step(grad), None if share is None else lambda: weights)


def masked_floor(share: float) -> Contender:
    rows = np.flatnonzero(_mask(share, TABLE[0]))
    arrays = random_array(TABLE, 0), random_array(TABLE, 1)
    return floor_of_rows(fastopt.rules.Adam(), *arrays, [(rows, rows)])
