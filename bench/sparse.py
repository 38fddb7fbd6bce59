"""Contenders on embedding tables. Each step takes the next of many batches, so rows start cold."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import fastopt

from .floors import floor_of_rows
from .work import Contender, random_array

BATCHES = 64


@dataclass
class Lookups:
    rule: fastopt.rules.Rule
    table_rows: int = 1_000_000
    width: int = 64
    touched: int = 8192
    zipf: bool = False
    bag: int = 1  # rows that share one row of values

    def table(self) -> np.ndarray:
        return random_array((self.table_rows, self.width), 0)

    def values(self) -> np.ndarray:
        return random_array((self.touched // self.bag, self.width), 1)

    def offsets(self) -> np.ndarray:
        return np.arange(0, self.touched + 1, self.bag)

    def batches(self) -> np.ndarray:
        rng, shape = np.random.default_rng(2), (BATCHES, self.touched)
        if not self.zipf:
            return rng.integers(self.table_rows, size=shape)
        return (rng.zipf(1.1, shape) % self.table_rows * 2654435761) % self.table_rows

    def contender(self, step: Any, table: Any) -> Contender:
        rows = self.batches()[0]
        return Contender(step, lambda: np.asarray(table)[rows])


def ours(work: Lookups, table: np.ndarray | None = None, **options: Any) -> Contender:
    table, values = work.table() if table is None else table, work.values()
    opt, batches = fastopt.Optimizer(table, work.rule, **options), itertools.cycle(work.batches())
    offsets = work.offsets() if work.bag > 1 else None
    opt.prepare(fastopt.Rows(work.batches()[0], values, offsets))
    return work.contender(lambda: opt.step(fastopt.Rows(next(batches), values, offsets)), table)


def floor(work: Lookups) -> Contender:
    """It is given the distinct rows, and sums no duplicates."""
    firsts = [(rows, np.sort(np.unique(rows, return_index=True)[1])) for rows in work.batches()]
    batches = [(rows[first], first // work.bag) for rows, first in firsts]
    return floor_of_rows(work.rule, work.table(), work.values(), batches)


def torch_sparse_adam(work: Lookups) -> Contender:
    table, values = torch.from_numpy(work.table()), torch.from_numpy(work.values())
    opt = torch.optim.SparseAdam([table], lr=work.rule.lr, eps=work.rule.hyperparameters["eps"])
    grads = itertools.cycle(
        [
            torch.sparse_coo_tensor(
                torch.from_numpy(rows)[None], values, table.shape, check_invariants=False
            )
            for rows in work.batches()
        ]
    )

    def step() -> None:
        table.grad = next(grads)
        opt.step()

    return work.contender(step, table)


def fbgemm(work: Lookups) -> Contender:
    """The fused backward-and-update operator alone, without autograd around it."""
    import fbgemm_gpu  # noqa: F401  (registers the operator)

    table, values = torch.from_numpy(work.table()), torch.from_numpy(work.values())
    batches = itertools.cycle(map(torch.from_numpy, work.batches()))
    on_host, start = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
    arguments = {
        "grad_output": values,
        "host_weights": table.view(-1),
        "weights_placements": on_host + 3,
        "weights_offsets": start,
        "D_offsets": torch.tensor([0, work.width], dtype=torch.int32),
        "max_D": work.width,
        "hash_size_cumsum": torch.tensor([0, work.table_rows]),
        "total_hash_size_bits": work.table_rows.bit_length(),
        "offsets": torch.from_numpy(work.offsets()),
        "pooling_mode": 0,
        "indice_weights": torch.empty(0),
        "stochastic_rounding": False,
        "momentum1_host": torch.from_numpy(np.zeros(work.table_rows, np.float32)),
        "momentum1_offsets": start,
        "momentum1_placements": on_host + 3,
        "eps": work.rule.hyperparameters["eps"],
        "learning_rate_tensor": torch.tensor(work.rule.lr),
    }
    operator = torch.ops.fbgemm.split_embedding_backward_codegen_rowwise_adagrad_cpu
    return work.contender(lambda: operator(indices=next(batches), **arguments), table)
