"""The caller's weights, and this rank's piece of each."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI

from fastopt.arrays import views
from fastopt.arrays.gradients import is_source
from fastopt.arrays.memory import HOST
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.formats.dtypes import BLOCK, wide_dtype
from fastopt.rules import Rule

from .lanes import WHOLE, Lane


def _unit(rule: Rule, shape: tuple[int, ...]) -> int:
    """Shares are whole tensors or whole rows if the rule needs that, or else blocks of int8."""
    if rule.needs_whole_tensor:
        return WHOLE
    return max(math.prod(shape[1:]), 1) if rule.walks_rows else BLOCK


def _piece_shape(rule: Rule, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    if rule.needs_whole_tensor:
        return shape if size else (0,) * max(len(shape), 1)
    unit = _unit(rule, shape)
    return (size // unit, unit) if rule.walks_rows else (size,)


class Partition:
    """Every rank has a piece of every parameter, if only an empty one, and so counts its steps."""

    def __init__(
        self, comm: MPI.Intracomm, sources: list[Any], labels: list[str], rules: list[Rule]
    ) -> None:
        self.sources, self.labels = sources, labels
        weights = views.weights_in_one_memory(sources, labels)
        views.require_memory(weights[0], HOST, labels[0])
        refuse_overlap(self._operands(weights))
        self.forms = [(array.shape, array.dtype) for array in weights]
        self.units = [_unit(rule, x.shape) for rule, x in zip(rules, weights, strict=True)]
        self._lanes = {}
        for dtype in dict.fromkeys(array.dtype for array in weights):
            members = [i for i, array in enumerate(weights) if array.dtype == dtype]
            sizes = [weights[i].size for i in members]
            units = [self.units[i] for i in members]
            self._lanes[dtype] = Lane(comm, members, dtype, sizes, units)
        lanes = [self._lanes[array.dtype] for array in weights]
        self.own = [lane.own[i] for i, lane in enumerate(lanes)]
        self.shapes = [  # of this rank's pieces
            _piece_shape(rule, array.shape, len(own))
            for rule, array, own in zip(rules, weights, self.own, strict=True)
        ]
        self._means = [lane.means[i].reshape(self.shapes[i]) for i, lane in enumerate(lanes)]

    def _operands(self, weights: list[np.ndarray]) -> list[Operand]:
        return [Operand(i, "weights", self.labels[i], x, True) for i, x in enumerate(weights)]

    def weights(self) -> list[np.ndarray]:
        """As they are now: the caller may have resized or moved them."""
        return views.weights_as_before(self.sources, self.labels, self.forms, HOST)

    def gradients(self, sources: list[Any], written: bool) -> list[np.ndarray | None]:
        read = views.writable_floats if written else views.readable_floats
        grads, operands = [], self._operands(self.weights()) if written else []
        for index, (grad, (shape, _)) in enumerate(zip(sources, self.forms, strict=True)):
            label = f"the gradient of {self.labels[index]}"
            if is_source(grad):
                form = type(grad).__name__
                raise TypeError(f"{label} is {form}, but a sharded step averages dense gradients")
            if grad is not None:
                grad = read(grad, label)
                views.require_memory(grad, HOST, label)
                views.require_shape(grad, shape, label)
            if written:
                operands.append(Operand(index, "grad", label, grad, True))
            grads.append(grad)
        refuse_overlap(operands)
        return grads

    def pieces(self, flat: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            array[own.start : own.stop].reshape(shape)
            for array, own, shape in zip(flat, self.own, self.shapes, strict=True)
        ]

    def present_pieces(self) -> list[np.ndarray]:
        """To read: those of weights that are not in C order are copies."""
        return self.pieces([array.ravel() for array in self.weights()])

    def scatter_mean(self, grads: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """This rank's pieces of the mean gradients, which the next call overwrites."""
        flat = [None if grad is None else grad.reshape(-1) for grad in grads]
        for lane in self._lanes.values():
            lane.scatter_mean(flat)
        return self._means

    @contextmanager
    def editing(self, weights: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """This rank's pieces. Afterwards every rank has every rank's, even after an error."""
        views.mark_written(self.sources)
        with _flattened(weights) as flat:
            try:
                yield self.pieces(flat)
            finally:
                for dtype, lane in self._lanes.items():
                    lane.gather(flat, dtype)

    def broadcast_weights(self) -> list[np.ndarray]:
        """Give every rank the first one's weights. Returns this rank's pieces of them."""
        with _flattened(self.weights()) as flat:
            for dtype, lane in self._lanes.items():
                lane.broadcast(flat, dtype)
        return self.pieces(flat)

    def assemble(self, pieces: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
        """Whole arrays from every rank's wide pieces. None must be None on all."""
        flat = [np.zeros(math.prod(shape), wide_dtype(dtype)) for shape, dtype in self.forms]
        for target, piece in zip(self.pieces(flat), pieces, strict=True):
            if piece is not None:
                target[...] = piece
        for dtype, lane in self._lanes.items():
            lane.gather(flat, wide_dtype(dtype))
        return [
            None if piece is None else array.reshape(shape)
            for array, piece, (shape, _) in zip(flat, pieces, self.forms, strict=True)
        ]


@contextmanager
def _flattened(weights: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """In C order, whatever each rank's layout. Arrays in another order are copied both ways."""
    flat = [array.ravel() for array in weights]
    try:
        yield flat
    finally:
        for array, values in zip(weights, flat, strict=True):
            if not array.flags.c_contiguous:
                array[...] = values.reshape(array.shape)
