"""Lets a kept plan take arrays that are not flat, through new flat copies at each step."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from fastopt.arrays.gradients import stored
from fastopt.arrays.layout import Order, Staging
from fastopt.arrays.overlap import Operand


def _whereabouts(array: Any) -> Any:
    if type(array) is not np.ndarray:
        return None
    return array.__array_interface__["data"], array.shape, array.strides, array.dtype


class Restager:
    """The plan sees only the copies, so it cannot tell whether their originals overlap anything.
    A call therefore fits only if every array that it writes lies just where validation found it.
    A gradient may move onto an original, which is harmless: it is read before the copy goes back.
    """

    def __init__(self, operands: Sequence[Operand], orders: dict[int, Order]) -> None:
        """`orders` has the order of each copy, by its original's position among the operands."""
        self._copied = [(at, order, operands[at].written) for at, order in orders.items()]
        self._expected = [
            (at, _whereabouts(x.array))
            for at, x in enumerate(operands)
            if x.written or at in orders
        ]

    def __call__(self, call: tuple[list[Any], ...], staging: Staging) -> Any:
        """The call with copies in the place of those arrays, or None if it does not fit."""
        items = list(chain(*call))
        if any(
            at < len(items) and _whereabouts(stored(items[at])) != x for at, x in self._expected
        ):
            return None
        for at, order, written in self._copied:
            items[at] = staging.stand_in(items[at], order, written)
        rest = iter(items)
        return tuple(list(islice(rest, len(own))) for own in call)
